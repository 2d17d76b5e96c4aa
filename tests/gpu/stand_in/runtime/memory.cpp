// Device memory, and copies to and from it.
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>

#include "runtime.h"

namespace emu {
namespace {

constexpr size_t PAGE_BYTES = 4096;
constexpr size_t SHARE_BYTES = ARENA_BYTES / MAX_DEVICES;

char* arena;
// How much of its share of the arena each device has handed out. An address is never handed out twice.
size_t used_bytes[MAX_DEVICES];

struct Blocks {
    std::map<void*, size_t> sizes;
};

size_t arena_offset(const void* address) {
    return reinterpret_cast<size_t>(address) - reinterpret_cast<size_t>(arena);
}

char* reachable(const void* address) {
    return is_on_device(address) ? bytes_of(address) : static_cast<char*>(const_cast<void*>(address));
}

// CUDA takes pageable memory through a buffer of its own, so the host may use that memory once the call returns.
cudaError_t copy_pageable(void* target, const void* source, size_t size, cudaStream_t stream) {
    if (CUgraph_st* capture = stream_of(stream)->capture) {
        capture->is_spoiled = true;
        return fail(cudaErrorStreamCaptureUnsupported);
    }
    if (is_on_device(source)) {
        drain(stream);
        memmove(target, bytes_of(source), size);
    } else {
        enqueue(stream, [to = reachable(target), buffer = std::string(reachable(source), size)] {
            memcpy(to, buffer.data(), buffer.size());
        });
    }
    return cudaSuccess;
}

}  // namespace

void reserve_arenas() {
    void* both = mmap(nullptr, 2 * ARENA_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (both == MAP_FAILED) {
        perror("emu: cannot reserve addresses for the devices");
        abort();
    }
    // A fork has no access to its parent's device memory.
    madvise(both, 2 * ARENA_BYTES, MADV_DONTFORK);
    arena = static_cast<char*>(both);
}

bool is_on_device(const void* address) {
    return arena_offset(address) < ARENA_BYTES;
}

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
    Call call;
    if (call.error) {
        return call.error;
    }
    *total_bytes = DEVICE_MEMORY_BYTES;
    *free_bytes = DEVICE_MEMORY_BYTES - used_bytes[current_device()];
    return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t size) {
    Call call(DuringCapture::FORBIDDEN);
    if (call.error) {
        return call.error;
    }
    size = (size + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    size_t& used = used_bytes[current_device()];
    if (used + size > SHARE_BYTES) {
        return fail(cudaErrorMemoryAllocation);
    }
    char* block = arena + current_device() * SHARE_BYTES + used;
    if (mprotect(bytes_of(block), size, PROT_READ | PROT_WRITE) != 0) {
        return fail(cudaErrorMemoryAllocation);
    }
    used += size;
    the<Blocks>().sizes[block] = size;
    count("cudaMalloc bytes", size);
    *address = block;
    return cudaSuccess;
}

cudaError_t cudaFree(void* address) {
    Call call(DuringCapture::FORBIDDEN);
    if (call.error || !address) {
        return call.error;
    }
    auto block = the<Blocks>().sizes.extract(address);
    if (!block) {
        return fail(cudaErrorInvalidValue);
    }
    // CUDA waits here for all work, any of which may use the block. torch's allocator relies on that.
    for (CUstream_st* stream : all_streams()) {
        stream->run_all();
    }
    madvise(bytes_of(address), block.mapped(), MADV_DONTNEED);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
    if (!start()) {
        return fail(cudaErrorInitializationError);
    }
    *attributes = {};
    attributes->devicePointer = const_cast<void*>(address);
    if (is_on_device(address)) {
        attributes->type = cudaMemoryTypeDevice;
        attributes->device = arena_offset(address) / SHARE_BYTES;
    } else {
        attributes->type = how_pinned(address, 1) == Pinned::NO ? cudaMemoryTypeUnregistered : cudaMemoryTypeHost;
    }
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind, cudaStream_t stream) {
    Call call;
    if (call.error) {
        return call.error;
    }
    std::string kind = "D2D";
    Pinned pinned = Pinned::WHOLLY;
    if (!is_on_device(target)) {
        kind = "D2H";
        pinned = how_pinned(target, size);
    } else if (!is_on_device(source)) {
        kind = "H2D";
        pinned = how_pinned(source, size);
    }
    if (pinned == Pinned::PARTLY) {
        return fail(cudaErrorInvalidValue);
    }
    if (pinned == Pinned::NO) {
        kind += " pageable";
    }
    count(kind);
    count(kind + " bytes", size);
    dry_work++;

    if (dry) {
        // A kernel's host code may read a result back and act on it. No launch has made one, and zero is harmless.
        if (!is_on_device(target)) {
            memset(target, 0, size);
        }
        return cudaSuccess;
    }
    if (pinned == Pinned::NO) {
        return copy_pageable(target, source, size, stream);
    }
    enqueue(stream, [to = reachable(target), from = reachable(source), size] { memmove(to, from, size); });
    return cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void* target, int /*target_device*/, const void* source, int /*source_device*/,
                                size_t size, cudaStream_t stream) {
    return cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, cudaMemcpyKind kind) {
    cudaError_t error = cudaMemcpyAsync(target, source, size, kind, nullptr);
    return error ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t size, cudaStream_t stream) {
    Call call;
    if (call.error) {
        return call.error;
    }
    count_launch();
    if (!dry) {
        enqueue(stream, [=] { memset(bytes_of(address), value, size); });
    }
    return cudaSuccess;
}

}  // extern "C"
}  // namespace emu
