// What the files that stand in for NCCL share.
#pragma once

#include <nccl.h>

#include <map>
#include <string>

#include "emu.h"

// nccl.h declares its handle as a pointer to a structure with this name, and leaves the contents to us.
struct ncclComm {
    std::string name;  // The same on every rank, and on no other communicator.
    int rank;
    int size;
    long splits = 0;
    // The number of messages so far, by peer.
    std::map<int, long> sent = {};
    std::map<int, long> received = {};

    // Returns at once, whether or not the peer is receiving.
    void send(int peer, const void* bytes, size_t byte_count);
    // Blocks until the peer's next message is there, which is for ever if the peer has died.
    void receive(int peer, void* bytes, size_t byte_count);
};

namespace emu {

size_t element_bytes(ncclDataType_t type);

// Reduces `ranks` arrays of `count` elements, which lie one after another in `parts`.
ncclResult_t reduce(void* target, const void* parts, size_t count, int ranks, ncclDataType_t type, ncclRedOp_t op);

}  // namespace emu
