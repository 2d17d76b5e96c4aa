// What every call goes through: initialization, the ban on CUDA in a fork, the lock, and errors.
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

#include "runtime.h"

namespace emu {
namespace {

std::atomic<bool> is_started;
std::atomic<bool> is_bad_fork;
std::atomic<cudaError_t> sticky;
thread_local cudaError_t last_error;

// kernels.so links to torch. It cannot be preloaded with the runtime, or every shell and tool would load torch too.
void load_kernels() {
    bool is_python = dlsym(RTLD_DEFAULT, "Py_Initialize");
    if (!is_python) {
        return;
    }
    Dl_info library;
    dladdr(reinterpret_cast<void*>(load_kernels), &library);
    std::string own_path = library.dli_fname;
    std::string path = own_path.substr(0, own_path.rfind('/')) + "/kernels.so";
    if (!dlopen(path.c_str(), RTLD_NOW)) {
        fprintf(stderr, "emu: %s\n", dlerror());
        abort();
    }
}

}  // namespace

double setting(const char* name, double otherwise) {
    const char* text = getenv(name);
    return text ? atof(text) : otherwise;
}

double now_s() {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void sleep_s(double seconds) {
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

cudaError_t fail(cudaError_t error) {
    last_error = error;
    return error;
}

cudaError_t sticky_error() {
    return sticky;
}

bool start() {
    static std::once_flag once;
    std::call_once(once, [] {
        reserve_arenas();
        is_started = true;
        pthread_atfork(nullptr, nullptr, [] { is_bad_fork = true; });
        load_kernels();
    });
    return !is_bad_fork;
}

bool has_started() {
    return is_started && !is_bad_fork;
}

std::recursive_mutex& runtime_lock() {
    return the<std::recursive_mutex>();
}

Call::Call(DuringCapture rule, const char* name) {
    // Before the lock: in a fork, it may be held by a thread that is no longer there.
    if (!start()) {
        error = fail(cudaErrorInitializationError);
        return;
    }
    held = std::unique_lock(runtime_lock());
    ensure_context(name);
    if (sticky) {
        error = fail(sticky);
    } else if (rule == DuringCapture::FORBIDDEN && spoil_capture(name)) {
        error = fail(cudaErrorStreamCaptureUnsupported);
    }
}

extern "C" {

cudaError_t cudaGetLastError() {
    return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
    return last_error;
}

// For tests. As after a device-side assert, every call that needs a context fails from now on.
void emu_break() {
    sticky = cudaErrorAssert;
}

}  // extern "C"
}  // namespace emu
