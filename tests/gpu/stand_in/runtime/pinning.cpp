// Pinned host memory. Nothing is really locked: the ranges are only recorded, and CUDA's rules are applied to them.
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <map>

#include "runtime.h"

namespace emu {
namespace {

// New pinned memory is filled with this, so that reading it too early cannot pass for a tensor of zeros.
constexpr int JUNK_BYTE = 0x5a;

enum class Origin { REGISTERED, ALLOCATED };

struct Range {
    size_t size;
    Origin origin;
};

// With a lock of their own, so that munmap, on any thread, does not wait for the work that a stream is running.
struct Pins {
    std::mutex lock;
    std::map<const char*, Range> by_start;
};

void remember(const void* address, Range range) {
    auto& pins = the<Pins>();
    std::lock_guard held(pins.lock);
    pins.by_start[static_cast<const char*>(address)] = range;
}

// Returns the size of the range, or 0 if no range of that origin starts at the address.
size_t forget(const void* address, Origin origin) {
    auto& pins = the<Pins>();
    std::lock_guard held(pins.lock);
    auto found = pins.by_start.find(static_cast<const char*>(address));
    if (found == pins.by_start.end() || found->second.origin != origin) {
        return 0;
    }
    return pins.by_start.extract(found).mapped().size;
}

// Linux does not let a driver pin what is read-only, or shared with a file on a disk.
bool can_pin(const void* address, size_t size) {
    size_t start = reinterpret_cast<size_t>(address);
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
        size_t low;
        size_t high;
        char permissions[5];
        unsigned device_major;
        sscanf(line.c_str(), "%zx-%zx %4s %*x %x", &low, &high, permissions, &device_major);
        bool overlaps = low < start + size && start < high;
        bool is_read_only = permissions[1] != 'w';
        bool is_shared_with_disk = permissions[3] == 's' && device_major != 0;
        if (overlaps && (is_read_only || is_shared_with_disk)) {
            return false;
        }
    }
    return true;
}

// A real device would go on using the old pages, which the process no longer sees.
void report_if_pinned(const char* call_name, void* address, size_t size) {
    if (how_pinned(address, size) != Pinned::NO) {
        fprintf(stderr, "emu: %s of memory that is still pinned\n", call_name);
        count("STALE PIN");
    }
}

}  // namespace

Pinned how_pinned(const void* address, size_t size) {
    if (!has_started()) {
        return Pinned::NO;
    }
    const char* start = static_cast<const char*>(address);
    const char* end = start + size;
    auto& pins = the<Pins>();
    std::lock_guard held(pins.lock);
    // Ranges do not overlap each other, so the last one that starts before `end` decides.
    auto next = pins.by_start.lower_bound(end);
    if (next == pins.by_start.begin()) {
        return Pinned::NO;
    }
    const auto& [range_start, range] = *std::prev(next);
    const char* range_end = range_start + range.size;
    if (range_end <= start) {
        return Pinned::NO;
    }
    return range_start <= start && end <= range_end ? Pinned::WHOLLY : Pinned::PARTLY;
}

extern "C" {

cudaError_t cudaHostRegister(void* address, size_t size, unsigned /*flags*/) {
    Call call(DuringCapture::FORBIDDEN);
    if (call.error) {
        return call.error;
    }
    call.unlock();
    // Both settings are read at each call, so that a test can change them as it goes.
    if (size == 0 || !can_pin(address, size) || setting("EMU_CANNOT_PIN", 0)) {
        return fail(cudaErrorInvalidValue);
    }
    if (how_pinned(address, size) != Pinned::NO) {
        return fail(cudaErrorHostMemoryAlreadyRegistered);
    }
    sleep_s(setting("EMU_PIN_S_PER_GB", 0) * size / 1e9);
    count("pins");
    count("pinned bytes", size);
    remember(address, {size, Origin::REGISTERED});
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
    Call call(DuringCapture::FORBIDDEN);
    if (call.error) {
        return call.error;
    }
    count("unpins");
    return forget(address, Origin::REGISTERED) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned /*flags*/) {
    Call call(DuringCapture::FORBIDDEN);
    if (call.error) {
        return call.error;
    }
    count("cudaHostAlloc");
    *address = nullptr;
    if (size == 0) {
        return cudaSuccess;
    }
    void* block = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) {
        return fail(cudaErrorMemoryAllocation);
    }
    memset(block, JUNK_BYTE, size);
    // A fork has no access to what CUDA has allocated for its parent.
    madvise(block, size, MADV_DONTFORK);
    remember(block, {size, Origin::ALLOCATED});
    *address = block;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) {
    Call call;
    if (call.error || !address) {
        return call.error;
    }
    size_t size = forget(address, Origin::ALLOCATED);
    if (size == 0) {
        return fail(cudaErrorInvalidValue);
    }
    munmap(address, size);
    return cudaSuccess;
}

// For tests. The bytes that cudaHostRegister has pinned, and cudaHostUnregister has not yet released.
long emu_pinned_bytes() {
    if (!has_started()) {
        return 0;
    }
    auto& pins = the<Pins>();
    std::lock_guard held(pins.lock);
    long total = 0;
    for (const auto& [start, range] : pins.by_start) {
        if (range.origin == Origin::REGISTERED) {
            total += range.size;
        }
    }
    return total;
}

// The C library's calls that take pages away from a process. These replace them, since the stand-in is preloaded.

int munmap(void* address, size_t size) noexcept {
    report_if_pinned("munmap", address, size);
    return syscall(SYS_munmap, address, size);
}

int madvise(void* address, size_t size, int advice) noexcept {
    if (advice == MADV_DONTNEED || advice == MADV_REMOVE) {
        report_if_pinned("madvise", address, size);
    }
    return syscall(SYS_madvise, address, size, advice);
}

void* mremap(void* address, size_t size, size_t new_size, int flags, ...) noexcept {
    void* new_address = nullptr;
    if (flags & MREMAP_FIXED) {
        va_list rest;
        va_start(rest, flags);
        new_address = va_arg(rest, void*);
        va_end(rest);
    }
    report_if_pinned("mremap", address, size);
    return reinterpret_cast<void*>(syscall(SYS_mremap, address, size, new_size, flags, new_address));
}

}  // extern "C"
}  // namespace emu
