// Communicators. Each message between two ranks is a file in EMU_NCCL_DIR.
#include "communicator.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <random>
#include <utility>

namespace {

constexpr int POLL_MICROSECONDS = 200;

std::string message_path(const std::string& communicator, int sender, int receiver, long number) {
    const char* folder = getenv("EMU_NCCL_DIR");
    if (!folder) {
        fprintf(stderr, "emu: NCCL needs EMU_NCCL_DIR, which the stand-in's `run` sets\n");
        abort();
    }
    std::string route = std::to_string(sender) + "." + std::to_string(receiver);
    return std::string(folder) + "/" + communicator + "." + route + "." + std::to_string(number);
}

}  // namespace

void ncclComm::send(int peer, const void* bytes, size_t byte_count) {
    std::string path = message_path(name, rank, peer, sent[peer]++);
    // Under another name until it is whole, since the peer reads it as soon as it appears.
    std::string partial = path + "~";
    std::ofstream file(partial, std::ios::binary);
    file.write(static_cast<const char*>(bytes), byte_count);
    file.close();
    if (!file || rename(partial.c_str(), path.c_str()) != 0) {
        perror(("emu: cannot write " + path).c_str());
        abort();
    }
}

void ncclComm::receive(int peer, void* bytes, size_t byte_count) {
    std::string path = message_path(name, peer, rank, received[peer]++);
    while (access(path.c_str(), F_OK) != 0) {
        usleep(POLL_MICROSECONDS);
    }
    std::ifstream(path, std::ios::binary).read(static_cast<char*>(bytes), byte_count);
    unlink(path.c_str());
}

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    std::random_device random;
    *id = {};
    snprintf(id->internal, sizeof id->internal, "%x%x", random(), random());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
    *comm = new ncclComm{.name = id.internal, .rank = rank, .size = size};
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
    return ncclCommInitRank(comm, size, id, rank);
}

// The ranks that give one color form a communicator, in the order of their keys and then of their old ranks.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* child, ncclConfig_t*) {
    struct Choice {
        int color;
        int key;
    };
    Choice own = {color, key};
    for (int peer = 0; peer < parent->size; peer++) {
        parent->send(peer, &own, sizeof own);
    }
    int rank = 0;
    int size = 0;
    for (int peer = 0; peer < parent->size; peer++) {
        Choice theirs;
        parent->receive(peer, &theirs, sizeof theirs);
        if (theirs.color == color) {
            size++;
            rank += std::pair(theirs.key, peer) < std::pair(key, parent->rank);
        }
    }
    std::string name = parent->name + "-" + std::to_string(parent->splits++) + "-" + std::to_string(color);
    *child = color < 0 ? nullptr : new ncclComm{.name = name, .rank = rank, .size = size};
    return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
    *size = comm->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
    *rank = comm->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
    *error = ncclSuccess;
    return ncclSuccess;
}

// These three keep the communicator, because another thread may still be blocked in one of its collectives.

ncclResult_t ncclCommFinalize(ncclComm_t) {
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t) {
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t) {
    return ncclSuccess;
}

}  // extern "C"
