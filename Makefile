PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Environments with other versions: the newest torch in its CUDA build, the oldest torch allowed, the newest Python.
GPU := .venv-gpu
OLDEST := .venv-oldest
PY314 := .venv-py314

STAND_IN := tests/gpu/stand_in
PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder

# What `make quick` leaves out: tests with launchers, servers or frameworks, and the longest of the rest.
SLOW := test_examples.py frameworks gpu proof sharding checkpoints/test_staging.py drill/test_demo.py drill/test_drill.py recovery/test_hosts.py recovery/test_nodes.py \
	recovery/test_run.py cli/test_copying.py cli/test_doctor.py journal/test_status.py journal/test_stragglers.py checkpoints/test_replicas.py \
	cluster/test_exit.py convert/test_hugging_face.py convert/test_direct_loads.py run/test_following.py run/test_thinning.py data/test_workers.py \
	checkpoints/test_failures.py checkpoints/test_layouts.py state/test_exact_resume.py training/test_interrupts.py \
	training/test_sigterm.py tier/test_local_tier.py tier/test_contract.py unasked $(patsubst %,storage/test_%.py,checksums conformance credentials faults jobs msc processes \
	relay runs spreading)

# What runs on other versions of torch and Python: the tests of state, checkpoints, training and the launcher.
ACROSS_VERSIONS := tests/state tests/checkpoints tests/training \
	$(patsubst %,tests/recovery/test_%.py,context run verdict)
# Of those, what leans most on torch's insides. The soak runs the rest on the newest torch.
ON_NEWEST := tests/state tests/checkpoints tests/training/test_checkpointer.py tests/recovery/test_context.py \
	tests/recovery/test_verdict.py tests/recovery/test_run.py::test_a_job_ends_with_the_same_bits_whatever_befalls_its_trainers
# Libraries that others import if they find them. They get a folder of their own, which only their tests put on the path.
APART := bitsandbytes tensordict torchrl hoptorch orjson pyvers
# Libraries that read what Waypost exports, likewise.
READERS := diffusers sentence-transformers scikit-learn scipy joblib threadpoolctl narwhals
SHORT_SOAK := folder steps --kills 10

.PHONY: demo test quick test-gpu test-newest newest stand-in lint bench soak soak-trainers soak-oldest soak-newest-python \
	gpu-check frameworks

demo: $(VENV)/.installed
	$(BIN)/waypost demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest $(PARALLEL) --durations 25

quick: $(VENV)/.installed-dev
	$(BIN)/pytest $(PARALLEL) $(addprefix --ignore=tests/,$(SLOW))

# Without CUDA the tests would be skipped, and the target would pass. So that is ruled out first.
test-gpu: stand-in newest
	EMU_DEVICES=2 $(STAND_IN)/run python -c \
		'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA on the stand-in.")'
	EMU_DEVICES=2 $(STAND_IN)/run pytest $(PARALLEL) tests/gpu

# On the CPU, even where there is a GPU.
test-newest: newest
	CUDA_VISIBLE_DEVICES= $(GPU)/bin/pytest $(PARALLEL) $(ON_NEWEST)

# The environment of the two targets above.
newest: $(GPU)/.installed-dev

stand-in: $(GPU)/.installed
	$(MAKE) --no-print-directory --jobs 2 --directory $(STAND_IN) EMU_HOME=$(abspath $(GPU))

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# DeepSpeed's writer looks for ninja on the path.
bench: $(VENV)/.installed-frameworks $(VENV)/.installed-bench
	-bash .ci/install-servers minio
	PATH=$(abspath $(BIN)):$$PATH $(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.installed-soak
	bash .ci/install-servers minio
	$(BIN)/python -m soak $(ARGS)
	$(MAKE) soak-trainers soak-oldest soak-newest-python

soak-trainers: $(VENV)/.installed-frameworks
	WAYPOST_WHOLE_TABLES=1 $(BIN)/pytest $(PARALLEL) tests/frameworks/test_*_table.py

soak-oldest: $(OLDEST)/.installed
	CUDA_VISIBLE_DEVICES= $(OLDEST)/bin/pytest $(PARALLEL) $(ACROSS_VERSIONS) tests/sharding
	CUDA_VISIBLE_DEVICES= $(OLDEST)/bin/python -m soak $(SHORT_SOAK)

soak-newest-python: $(PY314)/.installed
	CUDA_VISIBLE_DEVICES= $(PY314)/bin/pytest $(PARALLEL) $(ACROSS_VERSIONS) tests/sharding
	CUDA_VISIBLE_DEVICES= $(PY314)/bin/python -m soak $(SHORT_SOAK)

# With the torch that $(PYTHON) has, and no network.
gpu-check:
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("This needs a GPU that torch can use.")'
	$(PYTHON) -m pytest tests/gpu -m cuda
	$(PYTHON) -m benchmarks.gpu

# Lightning, Transformers and Ray. Without them, their tests are skipped.
frameworks: $(VENV)/.installed-frameworks

# torch goes in first and alone, so that no other package's range picks its build.
# The source is compiled, as in a wheel's install: under PYTHONDONTWRITEBYTECODE, every process would do that anew.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep '^torch==' constraints.txt)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	$(BIN)/python -m compileall -q src
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(VENV)/.installed-frameworks: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[frameworks]'
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/oldest transformers==5.3.0 'huggingface-hub<2' \
		'tokenizers<0.23' 'httpx<1' 'httpcore<2'
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/apart --constraint constraints.txt $(APART)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/readers --constraint constraints.txt $(READERS)
	touch $@

$(VENV)/.installed-soak: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[soak]'
	touch $@

$(VENV)/.installed-bench: $(VENV)/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@

# The versions of constraints.txt, for an environment that has another torch.
%/constraints.txt: constraints.txt
	mkdir -p $*
	grep -v '^torch==' $< > $@

$(GPU)/.installed: $(STAND_IN)/requirements.txt
	$(PYTHON) -m venv $(GPU)
	$(GPU)/bin/pip install --quiet --requirement $<
	touch $@

$(GPU)/.installed-dev: pyproject.toml $(GPU)/constraints.txt $(GPU)/.installed
	$(GPU)/bin/pip install --quiet --constraint $(GPU)/constraints.txt --requirement $(STAND_IN)/requirements.txt \
		--editable '.[dev,lightning,transformers]'
	$(GPU)/bin/pip install --quiet --no-deps --upgrade --target $(GPU)/apart --constraint $(GPU)/constraints.txt megatron-core
	$(GPU)/bin/python -m compileall -q src
	touch $@

# The newest torchao cannot be imported beside this torch.
$(OLDEST)/.installed: pyproject.toml $(OLDEST)/constraints.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)/constraints.txt 'torch==2.9.*' --editable '.[dev]'
	$(OLDEST)/bin/pip install --quiet torchao==0.15.0
	touch $@

$(PY314)/.installed: pyproject.toml $(STAND_IN)/requirements.txt $(PY314)/constraints.txt
	python=$$(bash .ci/install-python 3.14) && "$$python" -m venv $(PY314)
	$(PY314)/bin/pip install --quiet --constraint $(PY314)/constraints.txt \
		$$(grep '^torch==' $(STAND_IN)/requirements.txt) --editable '.[dev]'
	touch $@
