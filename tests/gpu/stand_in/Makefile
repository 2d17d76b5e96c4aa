# Builds the stand-in against the torch of the environment EMU_HOME. `make stand-in`, in the project's root, calls this.
EMU_HOME ?= $(abspath ../../../.venv-gpu)
BUILD := $(EMU_HOME)/stand-in
SITE := $(shell $(EMU_HOME)/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

HEADERS := $(wildcard *.h */*.h)
RUNTIME := $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard runtime/*.cpp nccl/*.cpp))
KERNELS := $(patsubst %.cpp,$(BUILD)/%.o,$(wildcard aten/*.cpp))

FLAGS := -std=c++20 -fPIC -Wall -Wextra -I. -isystem $(SITE)/nvidia/cu13/include
$(RUNTIME): FLAGS += -O1 -isystem $(SITE)/nvidia/nccl/include
# These spend their time in torch's own kernels, so optimizing them would only slow the build.
$(KERNELS): FLAGS += -O0 -isystem $(SITE)/torch/include
TORCH := -L$(SITE)/torch/lib -Wl,-rpath,$(SITE)/torch/lib -lc10 -lc10_cuda -ltorch_cpu -ltorch_cuda

.PHONY: all
all: $(BUILD)/kernels.so $(BUILD)/libemu.so $(BUILD)/libcuda.so.1 $(BUILD)/libnvidia-ml.so.1

$(BUILD)/%.o: %.cpp $(HEADERS) Makefile $(EMU_HOME)/.installed
	@mkdir -p $(@D)
	@echo "Compiling $<"
	@$(CXX) $(FLAGS) -c $< -o $@

# A library is renamed into place, because writing over it would crash the processes that have it loaded.
$(BUILD)/libemu.so: $(RUNTIME)
	@$(CXX) -shared $^ -o $@.new
	@mv $@.new $@

$(BUILD)/kernels.so: $(KERNELS)
	@$(CXX) -shared $^ -o $@.new $(TORCH)
	@mv $@.new $@

# torch opens the driver and NVML by these names.
$(BUILD)/libcuda.so.1 $(BUILD)/libnvidia-ml.so.1: | $(BUILD)/libemu.so
	@ln -sf libemu.so $@
