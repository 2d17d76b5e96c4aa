// What the files of the runtime share. None of them knows torch.
#pragma once

#include <sys/types.h>

#include <deque>
#include <mutex>
#include <vector>

#include "emu.h"

// CUDA's headers declare its handles as pointers to structures with these names, and leave the contents to us.

struct CUgraph_st {
    unsigned long long id;
    cudaStreamCaptureMode mode;
    pid_t capturing_thread;
    bool is_spoiled = false;
    std::vector<emu::Work> work = {};
};

// A position in a stream is the number of pieces of work that were queued before it.
struct CUstream_st {
    struct Queued {
        double queued_at_s;
        emu::Work work;
    };

    int device;
    size_t done = 0;
    std::deque<Queued> queue = {};
    CUgraph_st* capture = nullptr;
    double busy_until_s = 0;

    size_t end() const { return done + queue.size(); }
    void run_until(size_t position);
    void run_all() { run_until(end()); }
};

namespace emu {

constexpr int MAX_DEVICES = 8;
// What a device reports. It can allocate only its share of the arena.
constexpr size_t DEVICE_MEMORY_BYTES = size_t(80) << 30;

// The one object of a type. It is never destroyed, because torch's own destructors call CUDA as the process exits.
template <class T>
T& the() {
    static T* only = new T;
    return *only;
}

// calls.cpp

// The number in an environment variable.
double setting(const char* name, double otherwise);
double now_s();
void sleep_s(double seconds);
// Leaves an error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);
// The error that every call on a broken device returns, or cudaSuccess.
cudaError_t sticky_error();
// Initializes CUDA, once. False in a fork of a process that had done so.
bool start();
// Whether this very process has initialized CUDA.
bool has_started();
// Guards streams, events, graphs and device memory. Queued work runs with it held, and may call CUDA in turn.
std::recursive_mutex& runtime_lock();

enum class DuringCapture { ALLOWED, FORBIDDEN };

// How each call that needs a context begins. It holds the runtime's lock while it lives. If `error` is set, the call
// must return that and do nothing.
class Call {
    std::unique_lock<std::recursive_mutex> held;

public:
    explicit Call(DuringCapture rule = DuringCapture::ALLOWED, const char* name = __builtin_FUNCTION());
    // For a call that goes on to take time, during which other threads must be able to use CUDA.
    void unlock() { held.unlock(); }

    cudaError_t error = cudaSuccess;
};

// devices.cpp

int installed_devices();
int current_device();
bool has_context(int device);
// Gives the current device a context if it has none, and counts which call made it.
void ensure_context(const char* call_name);

// memory.cpp

void reserve_arenas();
bool is_on_device(const void* address);

// pinning.cpp

enum class Pinned { NO, WHOLLY, PARTLY };
// WHOLLY only if a single pinned range holds all the bytes, as a copy demands.
Pinned how_pinned(const void* address, size_t size);

// streams.cpp

// The stream that a handle stands for, which may be the current device's default stream.
CUstream_st* stream_of(cudaStream_t handle);
const std::vector<CUstream_st*>& all_streams();

// graphs.cpp

bool is_being_captured(CUgraph_st* graph);
// For a call that CUDA forbids during a capture: spoils a capture that forbids it to this thread, if there is one.
bool spoil_capture(const char* call_name);

}  // namespace emu
