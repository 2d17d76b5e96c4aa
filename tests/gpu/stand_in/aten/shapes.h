// Allocating the results of the operators whose own CUDA kernels cannot run, not even dry.
#pragma once

#include "host.h"

namespace emu {

// Learns the results' shapes by running the CPU's kernel on whatever the arguments hold now. Writes none of them.
Stack allocate_by_trial(const c10::OperatorHandle& op, const Stack& arguments, c10::Device device, uint64_t seed);

// For _int_mm, with the limits on shapes that its CUDA kernel has and its CPU kernel lacks.
Stack allocate_integer_product(const Stack& arguments);

}  // namespace emu
