// The little of CUDA's driver and of NVML that torch and Waypost call. Both libraries return 0 for success.
#include <dlfcn.h>

#include "runtime.h"

namespace emu {
namespace {

constexpr int SUCCESS = 0;

int not_supported() {
    return cudaErrorNotSupported;
}

}  // namespace

extern "C" {

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
    *flags = 0;
    *is_active = has_context(device);
    return SUCCESS;
}

// Callers only ask whether there is a context, so any address will do for one.
int cuCtxGetCurrent(void** context) {
    static char any;
    *context = has_context(current_device()) ? &any : nullptr;
    return SUCCESS;
}

int cuThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    return cudaThreadExchangeStreamCaptureMode(mode);
}

// torch looks up many functions of the driver at once, and fails if one is missing, even one that it never calls.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/, cudaDriverEntryPointQueryResult* status) {
    void* found = dlsym(RTLD_DEFAULT, name);
    *function = found ? found : reinterpret_cast<void*>(not_supported);
    if (status) {
        *status = cudaDriverEntryPointSuccess;
    }
    return cudaSuccess;
}

int nvmlInit() {
    return SUCCESS;
}

int nvmlInit_v2() {
    return SUCCESS;
}

// torch asks for a GPU's processes when it words an error about memory.
int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** device) {
    *device = nullptr;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* processes, void*) {
    *processes = 0;
    return SUCCESS;
}

// torch then looks these up too, and does not call them.
int nvmlDeviceGetNvLinkRemoteDeviceType() {
    return not_supported();
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2() {
    return not_supported();
}

int nvmlSystemGetCudaDriverVersion_v2() {
    return not_supported();
}

int nvmlDeviceGetCount_v2(int* devices) {
    *devices = installed_devices();
    return SUCCESS;
}

}  // extern "C"
}  // namespace emu
