// Running an operator's CPU kernel on the bytes that device tensors stand for.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <functional>
#include <vector>

namespace emu {

using at::Tensor;
using c10::IValue;
using c10::Stack;

// Queued work runs on whichever thread waits for it. While this lives, that thread's autograd, autocast and dispatch
// modes do not apply.
class WithoutModes {
    c10::impl::ForceDispatchKeyGuard keys{
        c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
    c10::AutoGradMode no_grad{false};
};

// An operator's name without "aten::" and without its overload.
std::string name_of(const c10::OperatorHandle& op);

// The tensors among the values, those in lists too, in order. Some may be undefined.
std::vector<Tensor> tensors_in(const Stack& values);

// The value, with each defined tensor in it changed.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change);

// The values as a launched kernel has them: the addresses of device tensors, and copies of the host's numbers. They
// keep no device memory alive, so a tensor that is freed too early is overwritten, as on a real device.
Stack on_host(Stack values);

// Runs the CPU's kernel on arguments from on_host(), and returns its results. Random draws depend on the seed alone.
Stack compute(const c10::OperatorHandle& op, Stack arguments, uint64_t seed);

// Runs compute(), and writes its results into the targets. A failure ends the process, since no caller is left to tell.
void compute_into(const std::vector<Tensor>& targets, const c10::OperatorHandle& op, const Stack& arguments,
                  uint64_t seed);

}  // namespace emu
