#include "host.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty_like.h>

#include <cstdio>
#include <cstdlib>

#include "emu.h"

namespace emu {
namespace {

Tensor copy_of(const Tensor& tensor) {
    Tensor copy = tensor.clone();
    // A Python number arrives as a tensor with this flag, which keeps it from widening the result's dtype.
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    }
    return copy;
}

Tensor host_alias_of(const Tensor& tensor) {
    const void* address = tensor.storage().data();
    c10::DataPtr bytes(address ? bytes_of(address) : nullptr, at::kCPU);
    c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), std::move(bytes));
    c10::DispatchKeySet keys(c10::DispatchKey::CPU);
    Tensor alias = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
    alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    alias._set_conj(tensor.is_conj());
    alias._set_neg(tensor.is_neg());
    return alias;
}

// native_dropout takes no generator, so the CPU's kernel would draw from the CPU's, and disturb it.
Stack dropout(const Stack& arguments, uint64_t seed) {
    const Tensor& input = arguments[0].toTensor();
    bool is_training = arguments[2].isNone() || arguments[2].toBool();
    double kept = is_training ? 1 - arguments[1].toDouble() : 1;
    Tensor mask = at::empty_like(input, at::kBool).bernoulli_(kept, at::detail::createCPUGenerator(seed));
    return {input.mul(mask).mul_(kept ? 1 / kept : 0), mask};
}

// Some CUDA kernels take a mix of half and full precision that the CPU's kernels refuse.
void unmix_precision(const std::string& name, Stack& arguments) {
    if (name == "_softmax" || name == "_log_softmax") {
        IValue& input = arguments[0];
        IValue& half_to_float = arguments[2];
        if (half_to_float.toBool()) {
            input = input.toTensor().to(at::kFloat);
            half_to_float = false;
        }
    } else if (name.ends_with("softmax_backward_data")) {
        const Tensor& gradient = arguments[0].toTensor();
        IValue& input_dtype = arguments[3];
        input_dtype = gradient.scalar_type();
    } else if (name == "native_layer_norm_backward") {
        at::ScalarType input_dtype = arguments[1].toTensor().scalar_type();
        IValue& mean = arguments[3];
        IValue& inverse_deviation = arguments[4];
        mean = mean.toTensor().to(input_dtype);
        inverse_deviation = inverse_deviation.toTensor().to(input_dtype);
    }
}

// The two devices' kernels differ in which of their side results they leave out.
bool has_elements(const Tensor& tensor) {
    return tensor.defined() && tensor.numel() > 0;
}

}  // namespace

std::string name_of(const c10::OperatorHandle& op) {
    const std::string& name = op.operator_name().name;
    return name.substr(name.rfind(':') + 1);
}

std::vector<Tensor> tensors_in(const Stack& values) {
    std::vector<Tensor> found;
    for (const IValue& value : values) {
        for (const IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
            if (item.isTensor()) {
                found.push_back(item.toTensor());
            }
        }
    }
    return found;
}

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
    if (value.isTensor() && value.toTensor().defined()) {
        return change(value.toTensor());
    }
    if (!value.isList() || value.isIntList()) {
        return value;
    }
    c10::impl::GenericList changed(value.toList().elementType());
    for (const IValue& item : value.toListRef()) {
        changed.push_back(map_tensors(item, change));
    }
    return changed;
}

Stack on_host(Stack values) {
    WithoutModes without_modes;
    auto for_kernel = [](const Tensor& tensor) { return tensor.is_cuda() ? host_alias_of(tensor) : copy_of(tensor); };
    for (IValue& value : values) {
        value = value.isDevice() ? IValue(c10::Device(at::kCPU)) : map_tensors(value, for_kernel);
    }
    return values;
}

Stack compute(const c10::OperatorHandle& op, Stack arguments, uint64_t seed) {
    WithoutModes without_modes;
    std::string name = name_of(op);
    if (name == "native_dropout") {
        return dropout(arguments, seed);
    }
    if (auto generator_at = op.schema().argumentIndexWithName("generator")) {
        arguments[*generator_at] = at::detail::createCPUGenerator(seed);
    }
    unmix_precision(name, arguments);
    op.callBoxed(arguments);
    return arguments;
}

void compute_into(const std::vector<Tensor>& targets, const c10::OperatorHandle& op, const Stack& arguments,
                  uint64_t seed) {
    WithoutModes without_modes;
    try {
        std::vector<Tensor> results = tensors_in(compute(op, arguments, seed));
        for (size_t at = 0; at < targets.size(); at++) {
            const Tensor& target = targets[at];
            const Tensor& result = results.at(at);
            if (has_elements(target) && has_elements(result) && result.data_ptr() != target.data_ptr()) {
                target.copy_(result.reshape(target.sizes()));
            }
        }
    } catch (const std::exception& error) {
        fprintf(stderr, "emu: the CPU cannot stand in for %s: %.600s\n", name_of(op).c_str(), error.what());
        abort();
    }
}

}  // namespace emu
