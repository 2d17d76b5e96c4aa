// CUDA graphs, and the rules on what may be called while one is captured. A graph is a list of work, in the order in
// which it was captured.
#include <unistd.h>

#include <cstdio>
#include <set>
#include <utility>

#include "runtime.h"

struct CUgraphExec_st {
    std::vector<emu::Work> work;
};

namespace emu {
namespace {

struct Captures {
    std::set<CUgraph_st*> open;
    unsigned long long begun = 0;
};

thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

// The rules that NVIDIA gives for cudaThreadExchangeStreamCaptureMode.
bool forbids_this_thread(const CUgraph_st& capture) {
    if (thread_mode == cudaStreamCaptureModeRelaxed || capture.mode == cudaStreamCaptureModeRelaxed) {
        return false;
    }
    if (capture.capturing_thread == gettid()) {
        return true;
    }
    return capture.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
}

cudaStreamCaptureStatus status_of(const CUgraph_st* capture) {
    if (!capture) {
        return cudaStreamCaptureStatusNone;
    }
    return capture->is_spoiled ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

}  // namespace

bool is_capturing(cudaStream_t stream) {
    std::lock_guard held(runtime_lock());
    return stream_of(stream)->capture;
}

bool is_being_captured(CUgraph_st* graph) {
    return the<Captures>().open.contains(graph);
}

bool spoil_capture(const char* call_name) {
    for (CUgraph_st* capture : the<Captures>().open) {
        if (forbids_this_thread(*capture)) {
            fprintf(stderr, "emu: %s during a capture\n", call_name);
            capture->is_spoiled = true;
            return true;
        }
    }
    return false;
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    std::swap(thread_mode, *mode);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    Call call;
    if (call.error) {
        return call.error;
    }
    auto& captures = the<Captures>();
    auto capture = new CUgraph_st{.id = ++captures.begun, .mode = mode, .capturing_thread = gettid()};
    captures.open.insert(capture);
    stream_of(stream)->capture = capture;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** /*dependencies*/,
                                     const cudaGraphEdgeData** /*edges*/, size_t* dependency_count) {
    Call call;
    if (call.error) {
        return call.error;
    }
    CUgraph_st* capture = stream_of(stream)->capture;
    *status = status_of(capture);
    if (id) {
        *id = capture ? capture->id : 0;
    }
    if (graph) {
        *graph = capture;
    }
    if (dependency_count) {
        *dependency_count = 0;
    }
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
    return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    Call call;
    if (call.error) {
        return call.error;
    }
    *graph = nullptr;
    CUgraph_st* capture = stream_of(stream)->capture;
    if (!capture) {
        return fail(cudaErrorIllegalState);
    }
    the<Captures>().open.erase(capture);
    for (CUstream_st* each : all_streams()) {
        if (each->capture == capture) {
            each->capture = nullptr;
        }
    }
    if (capture->is_spoiled) {
        return fail(cudaErrorStreamCaptureInvalidated);
    }
    *graph = capture;
    return cudaSuccess;
}

// torch asks only for the number, to warn of an empty graph.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, size_t* node_count) {
    *node_count = graph->work.size();
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long /*flags*/) {
    *instance = new CUgraphExec_st{graph->work};
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* instance, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiateWithFlags(instance, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
    Call call;
    if (call.error) {
        return call.error;
    }
    for (const Work& work : instance->work) {
        enqueue(stream, work);
    }
    return cudaSuccess;
}

// The graph is kept: events still point to it, and would be taken for part of a later capture at the same address.
cudaError_t cudaGraphDestroy(cudaGraph_t) {
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
    delete instance;
    return cudaSuccess;
}

}  // extern "C"
}  // namespace emu
