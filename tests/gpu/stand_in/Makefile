# Builds the stand-in against the torch of the environment EMU_HOME. `make stand-in`, in the project's root, calls this.
EMU_HOME ?= $(abspath ../../../.venv-gpu)
BUILD ?= $(EMU_HOME)/stand-in
SITE := $(shell $(EMU_HOME)/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
FLAGS := -std=c++20 -shared -fPIC -w -I$(SITE)/nvidia/cu13/include

all: $(BUILD)/libemu.so $(BUILD)/kernels.so

$(BUILD)/libemu.so: runtime.cpp nccl.cpp emu.h $(EMU_HOME)/.installed
	mkdir -p $(BUILD)
	$(CXX) $(FLAGS) -O1 -I$(SITE)/nvidia/nccl/include runtime.cpp nccl.cpp -o $@.new
	mv $@.new $@
	ln -sf libemu.so $(BUILD)/libcuda.so.1
	ln -sf libemu.so $(BUILD)/libnvidia-ml.so.1

$(BUILD)/kernels.so: kernels.cpp emu.h $(EMU_HOME)/.installed
	mkdir -p $(BUILD)
	$(CXX) $(FLAGS) -O0 -I$(SITE)/torch/include $< -o $@.new -L$(SITE)/torch/lib -Wl,-rpath,$(SITE)/torch/lib -lc10 -lc10_cuda -ltorch_cpu -ltorch_cuda
	mv $@.new $@
