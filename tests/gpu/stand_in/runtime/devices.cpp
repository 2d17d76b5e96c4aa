// How many devices there are, which is current, and what they are like. Each claims to be an A100.
#include <atomic>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "runtime.h"

namespace emu {
namespace {

constexpr int CUDA_13 = 13000;
constexpr int COMPUTE_CAPABILITY_MAJOR = 8;
constexpr int MULTIPROCESSORS = 108;
constexpr int SHARED_BYTES_PER_BLOCK = 48 << 10;

thread_local int current;
std::atomic<bool> contexts[MAX_DEVICES];

int visible_devices() {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    bool are_all_hidden = visible && !*visible;
    return are_all_hidden ? 0 : installed_devices();
}

}  // namespace

int installed_devices() {
    int devices = setting("EMU_DEVICES", 1);
    if (devices < 0 || devices > MAX_DEVICES) {
        fprintf(stderr, "emu: EMU_DEVICES is %d, but must be from 0 to %d\n", devices, MAX_DEVICES);
        abort();
    }
    return devices;
}

int current_device() {
    return current;
}

bool has_context(int device) {
    return contexts[device];
}

void ensure_context(const char* call_name) {
    if (!contexts[current].exchange(true)) {
        count("context on " + std::to_string(current) + " by " + call_name);
    }
}

extern "C" {

cudaError_t cudaGetDeviceCount(int* devices) {
    *devices = 0;
    if (!start()) {
        return fail(cudaErrorInitializationError);
    }
    *devices = visible_devices();
    return *devices ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
    if (!start()) {
        return fail(cudaErrorInitializationError);
    }
    *device = current;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    if (!start()) {
        return fail(cudaErrorInitializationError);
    }
    if (device < 0 || device >= visible_devices()) {
        return fail(cudaErrorInvalidDevice);
    }
    current = device;
    ensure_context(__func__);
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
    *version = CUDA_13;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
    *version = CUDA_13;
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int /*device*/, int /*peer*/) {
    *can_access = false;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
    snprintf(text, size, "0000:0%d:00.0", device);
    return cudaSuccess;
}

// The host code of torch's kernels sizes its launches by these, and divides by several of them.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
    if (!start()) {
        return fail(cudaErrorInitializationError);
    }
    *properties = {};
    strcpy(properties->name, "Emulated A100");
    properties->major = COMPUTE_CAPABILITY_MAJOR;
    properties->totalGlobalMem = DEVICE_MEMORY_BYTES;
    properties->unifiedAddressing = true;
    properties->l2CacheSize = 40 << 20;
    properties->multiProcessorCount = MULTIPROCESSORS;
    properties->warpSize = 32;
    properties->maxThreadsPerBlock = 1024;
    properties->maxThreadsDim[0] = 1024;
    properties->maxThreadsDim[1] = 1024;
    properties->maxThreadsDim[2] = 64;
    properties->maxGridSize[0] = INT_MAX;
    properties->maxGridSize[1] = 65535;
    properties->maxGridSize[2] = 65535;
    properties->maxThreadsPerMultiProcessor = 2048;
    properties->maxBlocksPerMultiProcessor = 32;
    properties->regsPerBlock = 65536;
    properties->regsPerMultiprocessor = 65536;
    properties->sharedMemPerBlock = SHARED_BYTES_PER_BLOCK;
    properties->sharedMemPerBlockOptin = 163 << 10;
    properties->sharedMemPerMultiprocessor = 163 << 10;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
    switch (attribute) {
        case cudaDevAttrMultiProcessorCount:
            *value = MULTIPROCESSORS;
            break;
        case cudaDevAttrComputeCapabilityMajor:
            *value = COMPUTE_CAPABILITY_MAJOR;
            break;
        case cudaDevAttrMaxGridDimX:
            *value = INT_MAX;
            break;
        case cudaDevAttrMaxSharedMemoryPerBlock:
            *value = SHARED_BYTES_PER_BLOCK;
            break;
        default:
            *value = 0;
    }
    return cudaSuccess;
}

}  // extern "C"
}  // namespace emu
