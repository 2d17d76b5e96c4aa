// The arithmetic of NCCL's reductions. Every rank adds in the order of the ranks, so all get the same bits.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "communicator.h"

namespace emu {
namespace {

// The factors of the operators that ncclRedOpCreatePreMulSum has made. Their numbers follow those of NCCL's own.
std::vector<double> factors;

// The upper half of a float.
struct Bfloat16 {
    uint16_t bits;

    Bfloat16(float value) {
        auto wide = std::bit_cast<uint32_t>(value);
        uint32_t to_nearest_even = 0x7fff + (wide >> 16 & 1);
        bits = (wide + to_nearest_even) >> 16;
    }

    operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <class Total>
Total combine(Total total, Total next, ncclRedOp_t op) {
    switch (op) {
        case ncclProd:
            return total * next;
        case ncclMax:
            return std::max(total, next);
        case ncclMin:
            return std::min(total, next);
        default:
            return total + next;
    }
}

template <class Element, class Total>
ncclResult_t reduce_as(void* target, const void* parts, size_t count, int ranks, ncclRedOp_t op) {
    auto elements = static_cast<const Element*>(parts);
    for (size_t at = 0; at < count; at++) {
        Total total = elements[at];
        for (int rank = 1; rank < ranks; rank++) {
            total = combine<Total>(total, elements[rank * count + at], op);
        }
        if (op == ncclAvg) {
            total /= ranks;
        } else if (op >= ncclNumOps) {
            total *= factors[op - ncclNumOps];
        }
        static_cast<Element*>(target)[at] = Element(total);
    }
    return ncclSuccess;
}

}  // namespace

size_t element_bytes(ncclDataType_t type) {
    switch (type) {
        case ncclInt64:
        case ncclUint64:
        case ncclFloat64:
            return 8;
        case ncclInt32:
        case ncclUint32:
        case ncclFloat32:
            return 4;
        case ncclFloat16:
        case ncclBfloat16:
            return 2;
        default:
            return 1;
    }
}

ncclResult_t reduce(void* target, const void* parts, size_t count, int ranks, ncclDataType_t type, ncclRedOp_t op) {
    switch (type) {
        case ncclInt8:
            return reduce_as<int8_t, int64_t>(target, parts, count, ranks, op);
        case ncclUint8:
            return reduce_as<uint8_t, int64_t>(target, parts, count, ranks, op);
        case ncclInt32:
            return reduce_as<int32_t, int64_t>(target, parts, count, ranks, op);
        case ncclUint32:
            return reduce_as<uint32_t, int64_t>(target, parts, count, ranks, op);
        case ncclInt64:
            return reduce_as<int64_t, int64_t>(target, parts, count, ranks, op);
        case ncclUint64:
            return reduce_as<uint64_t, uint64_t>(target, parts, count, ranks, op);
        case ncclFloat16:
            return reduce_as<_Float16, float>(target, parts, count, ranks, op);
        case ncclBfloat16:
            return reduce_as<Bfloat16, float>(target, parts, count, ranks, op);
        case ncclFloat32:
            return reduce_as<float, float>(target, parts, count, ranks, op);
        case ncclFloat64:
            return reduce_as<double, double>(target, parts, count, ranks, op);
        default:
            return ncclInvalidArgument;
    }
}

extern "C" {

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* factor, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t) {
    if (type != ncclFloat32 || residence != ncclScalarHostImmediate) {
        return ncclInvalidArgument;
    }
    *op = ncclRedOp_t(ncclNumOps + factors.size());
    factors.push_back(*static_cast<float*>(factor));
    return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) {
    return ncclSuccess;
}

}  // extern "C"
}  // namespace emu
