// Kernel launches. They are counted and do nothing; the files in aten/ supply their results.
#include <cstdio>

#include "runtime.h"

namespace emu {

thread_local int dry;
thread_local long dry_work;

namespace {

cudaError_t launch() {
    if (cudaError_t error = sticky_error()) {
        return fail(error);
    }
    count_launch();
    if (!dry) {
        // Nothing will fill in this kernel's results, and a test must not go on with whatever the memory held.
        fprintf(stderr, "emu: a kernel that nothing stands in for\n");
        return fail(cudaErrorNoKernelImageForDevice);
    }
    return cudaSuccess;
}

}  // namespace

extern "C" {

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
    return launch();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
    return launch();
}

cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) {
    return cudaSuccess;
}

// The host code of torch's kernels picks its algorithms and block sizes by this answer and the next.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
    *attributes = {};
    attributes->maxThreadsPerBlock = 1024;
    attributes->ptxVersion = 80;
    attributes->binaryVersion = 80;
    attributes->numRegs = 32;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
    *blocks = 2;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* kernel, int threads, size_t bytes) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks, kernel, threads, bytes, 0);
}

// The code that nvcc generates calls the rest, to register kernels and to launch them with <<<...>>>. No argument is
// needed here, and C's calling convention lets them go undeclared.

void** __cudaRegisterFatBinary() {
    static void* handle;
    return &handle;
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterFunction() {}
void __cudaRegisterVar() {}

cudaError_t __cudaPushCallConfiguration() {
    return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration() {
    return cudaSuccess;
}

cudaError_t __cudaGetKernel() {
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel() {
    return launch();
}

}  // extern "C"
}  // namespace emu
