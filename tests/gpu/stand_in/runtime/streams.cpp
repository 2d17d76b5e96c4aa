// Streams and events. Work runs as late as CUDA allows, on the thread that waits for it, so that a missing wait gives
// a wrong result every time, and not only in a rare race.
#include <algorithm>

#include "runtime.h"

struct CUevent_st {
    CUstream_st* stream = nullptr;  // None until the event is recorded.
    size_t position = 0;
    double recorded_at_s = 0;
    CUgraph_st* capture = nullptr;
};

void CUstream_st::run_until(size_t position) {
    while (done < position) {
        // Off the queue first: the work may be a wait for another stream, which in turn waits for this one.
        emu::Work next = std::move(queue.front().work);
        queue.pop_front();
        done++;
        next();
    }
}

namespace emu {
namespace {

struct Streams {
    // The devices' default streams come first, in order.
    std::vector<CUstream_st*> all;

    Streams() {
        for (int device = 0; device < MAX_DEVICES; device++) {
            all.push_back(new CUstream_st{device});
        }
    }
};

// A query runs the work that is old enough. Otherwise a loop that only polls would never end.
cudaError_t query(CUstream_st* stream, size_t position) {
    static const double lag_s = setting("EMU_LAG_S", 0.2);
    while (stream->done < position && stream->queue.front().queued_at_s < now_s() - lag_s) {
        stream->run_until(stream->done + 1);
    }
    return stream->done < position ? fail(cudaErrorNotReady) : cudaSuccess;
}

}  // namespace

CUstream_st* stream_of(cudaStream_t handle) {
    bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
    return is_default ? all_streams()[current_device()] : handle;
}

const std::vector<CUstream_st*>& all_streams() {
    return the<Streams>().all;
}

void enqueue(cudaStream_t handle, Work work) {
    static const size_t depth = setting("EMU_DEPTH", 4096);
    std::lock_guard held(runtime_lock());
    CUstream_st* stream = stream_of(handle);
    if (stream->capture) {
        stream->capture->work.push_back(std::move(work));
        return;
    }
    stream->queue.push_back({now_s(), std::move(work)});
    if (stream->queue.size() > depth) {
        stream->run_until(stream->done + 1);
    }
}

void drain(cudaStream_t handle) {
    std::lock_guard held(runtime_lock());
    stream_of(handle)->run_all();
}

extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*priority*/) {
    Call call;
    if (call.error) {
        return call.error;
    }
    *stream = new CUstream_st{current_device()};
    the<Streams>().all.push_back(*stream);
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

// The stream is kept, since it may have work left, and events point to it.
cudaError_t cudaStreamDestroy(cudaStream_t) {
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
    *priority = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
    Call call(DuringCapture::FORBIDDEN);
    if (call.error) {
        return call.error;
    }
    CUstream_st* stream = stream_of(handle);
    return query(stream, stream->end());
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    Call call(DuringCapture::FORBIDDEN);
    if (call.error) {
        return call.error;
    }
    count("stream syncs");
    CUstream_st* stream = stream_of(handle);
    stream->run_all();
    double busy_s = stream->busy_until_s - now_s();
    call.unlock();
    sleep_s(busy_s);
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    Call call(DuringCapture::FORBIDDEN);
    if (call.error) {
        return call.error;
    }
    count("device syncs");
    for (CUstream_st* stream : all_streams()) {
        if (stream->device == current_device()) {
            stream->run_all();
        }
    }
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
    Call call;
    if (call.error) {
        return call.error;
    }
    if (is_being_captured(event->capture)) {
        // This is how a second stream joins a capture.
        stream_of(stream)->capture = event->capture;
    } else if (event->stream) {
        enqueue(stream, [other = event->stream, position = event->position] { other->run_until(position); });
    }
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
    Call call;
    if (call.error) {
        return call.error;
    }
    *event = new CUevent_st;
    return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
    return cudaEventCreateWithFlags(event, 0);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    if (!start()) {
        return fail(cudaErrorInitializationError);
    }
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    Call call;
    if (call.error) {
        return call.error;
    }
    count("events");
    CUstream_st* stream = stream_of(handle);
    *event = {.stream = stream, .position = stream->end(), .recorded_at_s = now_s(), .capture = stream->capture};
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    Call call(DuringCapture::FORBIDDEN);
    if (call.error) {
        return call.error;
    }
    count("event queries");
    return event->stream ? query(event->stream, event->position) : cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    Call call(DuringCapture::FORBIDDEN);
    if (call.error) {
        return call.error;
    }
    if (event->stream && event->stream->done < event->position) {
        count("event syncs");
        event->stream->run_until(event->position);
    } else {
        count("event syncs, already done");
    }
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t second) {
    *milliseconds = (second->recorded_at_s - first->recorded_at_s) * 1e3;
    return cudaSuccess;
}

// For tests. As if a kernel of this length had been launched on the default stream. Only cudaStreamSynchronize waits.
void emu_busy(int microseconds) {
    std::lock_guard held(runtime_lock());
    CUstream_st* stream = stream_of(nullptr);
    stream->busy_until_s = std::max(stream->busy_until_s, now_s()) + microseconds / 1e6;
}

// For tests. The kernels, copies and waits for events that are queued on all streams, and have not run.
long emu_backlog() {
    if (!has_started()) {
        return 0;
    }
    std::lock_guard held(runtime_lock());
    long total = 0;
    for (CUstream_st* stream : all_streams()) {
        total += stream->queue.size();
    }
    return total;
}

}  // extern "C"
}  // namespace emu
