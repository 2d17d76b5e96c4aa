#include "shapes.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

namespace emu {

Stack allocate_by_trial(const c10::OperatorHandle& op, const Stack& arguments, c10::Device device, uint64_t seed) {
    Stack trial = on_host(arguments);
    std::vector<Tensor> written;
    for (size_t at = 0; at < arguments.size(); at++) {
        if (op.schema().is_mutable({c10::SchemaArgType::input, at})) {
            WithoutModes without_modes;
            written.push_back(arguments[at].toTensor());
            trial[at] = trial[at].toTensor().clone();
        }
    }

    Stack results;
    for (const IValue& example : compute(op, trial, seed)) {
        // An operator that writes its arguments returns those first, in order.
        if (results.size() < written.size()) {
            const Tensor& argument = written[results.size()];
            if (argument.sizes() != example.toTensor().sizes()) {
                argument.resize_(example.toTensor().sizes());
            }
            results.push_back(argument);
        } else {
            results.push_back(map_tensors(example, [&](const Tensor& like) {
                return at::empty_strided(like.sizes(), like.strides(), like.options().device(device));
            }));
        }
    }
    return results;
}

Stack allocate_integer_product(const Stack& arguments) {
    const Tensor& left = arguments[0].toTensor();
    const Tensor& right = arguments[1].toTensor();
    TORCH_CHECK(left.dim() == 2 && right.dim() == 2, "_int_mm takes two matrices");
    TORCH_CHECK(left.scalar_type() == at::kChar && right.scalar_type() == at::kChar, "_int_mm takes int8 matrices");
    int64_t rows = left.size(0);
    int64_t inner = left.size(1);
    int64_t columns = right.size(1);
    TORCH_CHECK(rows > 16, "self.size(0) needs to be greater than 16, but got ", rows);
    TORCH_CHECK(inner > 0 && inner % 8 == 0,
                "self.size(1) needs to be greater than 0 and a multiple of 8, but got ", inner);
    TORCH_CHECK(inner == right.size(0),
                "self.size(1) needs to match mat2.size(0), but got ", inner, " and ", right.size(0));
    TORCH_CHECK(columns > 0 && columns % 8 == 0,
                "mat2.size(1) needs to be greater than 0 and a multiple of 8, but got ", columns);

    bool has_out = arguments.size() > 2;
    if (!has_out) {
        return {at::empty({rows, columns}, left.options().dtype(at::kInt))};
    }
    const Tensor& out = arguments[2].toTensor();
    TORCH_CHECK(out.scalar_type() == at::kInt, "Expected result dtype to be of type kInt but got ", out.scalar_type());
    TORCH_CHECK(out.sizes().equals({rows, columns}), "Expected result to be ", rows, " by ", columns);
    TORCH_CHECK(out.is_contiguous(), "Expected result to be contiguous.");
    return {out};
}

}  // namespace emu
