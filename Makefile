PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# What `make quick` leaves out: tests with launchers, servers or frameworks, and the longest of the rest.
SLOW := test_examples.py frameworks gpu proof checkpoints/test_staging.py drill/test_demo.py drill/test_drill.py recovery/test_hosts.py recovery/test_nodes.py \
	recovery/test_run.py cli/test_copying.py cli/test_doctor.py journal/test_status.py journal/test_stragglers.py checkpoints/test_replicas.py \
	cluster/test_exit.py convert/test_hugging_face.py convert/test_direct_loads.py run/test_following.py run/test_thinning.py data/test_workers.py \
	checkpoints/test_failures.py checkpoints/test_layouts.py state/test_exact_resume.py training/test_interrupts.py \
	training/test_sigterm.py tier/test_local_tier.py $(patsubst %,storage/test_%.py,checksums conformance credentials faults jobs msc processes \
	relay runs spreading)

.PHONY: demo test quick lint bench soak gpu-check frameworks

demo: $(VENV)/.installed
	$(BIN)/waypost demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

quick: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(addprefix --ignore=tests/,$(SLOW))

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-frameworks $(VENV)/.installed-bench
	-bash .ci/install-servers minio
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.installed-soak
	bash .ci/install-servers minio
	$(BIN)/python -m soak $(ARGS)

# With the torch that $(PYTHON) has, and no network.
gpu-check:
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("This needs a GPU that torch can use.")'
	timeout 180 $(PYTHON) -m pytest tests/gpu -m cuda
	timeout 290 $(PYTHON) -m benchmarks.gpu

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
	touch $@

$(VENV)/.installed-soak: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[soak]'
	touch $@

$(VENV)/.installed-bench: $(VENV)/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@
