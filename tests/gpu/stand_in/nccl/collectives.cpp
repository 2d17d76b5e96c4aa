// NCCL's collectives, sends and receives. Each runs its stream's work and then blocks the host, which the real ones
// do not.
#include <vector>

#include "communicator.h"

namespace emu {
namespace {

// Within a group, receives are put off until its end. Two ranks that both receive before they send would otherwise
// wait for each other.
thread_local int group_depth;
thread_local std::vector<Work> group_receives;

void begin_collective(cudaStream_t stream) {
    drain(stream);
    count("collectives");
}

// Rank r is sent the bytes that begin at r * stride_bytes.
void send_to_all(ncclComm_t comm, const char* source, size_t size, size_t stride_bytes = 0) {
    for (int peer = 0; peer < comm->size; peer++) {
        comm->send(peer, source + peer * stride_bytes, size);
    }
}

void receive_from_all(ncclComm_t comm, char* target, size_t size) {
    for (int peer = 0; peer < comm->size; peer++) {
        comm->receive(peer, target + peer * size, size);
    }
}

ncclResult_t receive_reduced(ncclComm_t comm, char* target, size_t count, ncclDataType_t type, ncclRedOp_t op) {
    size_t size = count * element_bytes(type);
    std::vector<char> parts(size * comm->size);
    receive_from_all(comm, parts.data(), size);
    return reduce(target, parts.data(), count, comm->size, type, op);
}

}  // namespace

extern "C" {

ncclResult_t ncclGroupStart() {
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
    group_depth--;
    if (group_depth == 0) {
        for (const Work& receive : group_receives) {
            receive();
        }
        group_receives.clear();
    }
    return ncclSuccess;
}

ncclResult_t ncclSend(const void* source, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    drain(stream);
    comm->send(peer, bytes_of(source), count * element_bytes(type));
    return ncclSuccess;
}

ncclResult_t ncclRecv(void* target, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
    drain(stream);
    ncclGroupStart();
    group_receives.push_back([=] { comm->receive(peer, bytes_of(target), count * element_bytes(type)); });
    return ncclGroupEnd();
}

ncclResult_t ncclAllReduce(const void* source, void* target, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
    begin_collective(stream);
    send_to_all(comm, bytes_of(source), count * element_bytes(type));
    return receive_reduced(comm, bytes_of(target), count, type, op);
}

ncclResult_t ncclReduceScatter(const void* source, void* target, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
    begin_collective(stream);
    size_t size = count * element_bytes(type);
    send_to_all(comm, bytes_of(source), size, size);
    return receive_reduced(comm, bytes_of(target), count, type, op);
}

ncclResult_t ncclReduce(const void* source, void* target, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, cudaStream_t stream) {
    begin_collective(stream);
    comm->send(root, bytes_of(source), count * element_bytes(type));
    return comm->rank == root ? receive_reduced(comm, bytes_of(target), count, type, op) : ncclSuccess;
}

ncclResult_t ncclAllGather(const void* source, void* target, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    begin_collective(stream);
    size_t size = count * element_bytes(type);
    send_to_all(comm, bytes_of(source), size);
    receive_from_all(comm, bytes_of(target), size);
    return ncclSuccess;
}

ncclResult_t ncclGather(const void* source, void* target, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
    begin_collective(stream);
    size_t size = count * element_bytes(type);
    comm->send(root, bytes_of(source), size);
    if (comm->rank == root) {
        receive_from_all(comm, bytes_of(target), size);
    }
    return ncclSuccess;
}

ncclResult_t ncclAlltoAll(const void* source, void* target, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
    begin_collective(stream);
    size_t size = count * element_bytes(type);
    send_to_all(comm, bytes_of(source), size, size);
    receive_from_all(comm, bytes_of(target), size);
    return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void* source, void* target, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    begin_collective(stream);
    size_t size = count * element_bytes(type);
    if (comm->rank == root) {
        send_to_all(comm, bytes_of(source), size);
    }
    comm->receive(root, bytes_of(target), size);
    return ncclSuccess;
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

}  // extern "C"
}  // namespace emu
