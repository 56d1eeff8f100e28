// The op that adds LoRA adapters to a layer's result. core/lora/lora.h says what it computes.
#include "core/lora/lora.h"

#include <array>

#include "torch/support/c_call.h"
#include "torch/support/recording.h"
#include "torch/support/registration.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

AdapterStack stack_of(const Argument& stack) {
  return {{stack.bytes(), stack.stride(1), stack.stride(2)}, stack.stride(0)};
}

// It adds to the columns of y from `first_column` on. `adapters` may have more entries than there are tokens.
void add_lora_op(const Tensor& y_tensor, Tensor x_tensor, MaybeTensor a_tensor, Tensor b_tensor, Tensor adapter_tensor,
                 Index first_column) {
  constexpr const char* kOp = "add_lora";
  Argument y(kOp, "y", y_tensor);
  const Dtype dtype = y.with_dims(2, "[tokens, columns]").writable().float_dtype();
  if (y.size(1) > 1 && y.stride(1) != 1) y.refuse(" has a stride of ", y.stride(1), " within a row");
  const Index tokens = y.size(0);

  Argument b(kOp, "b", std::move(b_tensor));
  b.with_dims(3, "[adapters, N, rank]").with_dtype(y.dtype(), "y").apart_from(y);
  if (first_column < 0 || first_column > y.size(1) - b.size(1)) {
    refuse(kOp, "b has ", b.size(1), " rows and first_column is ", first_column, ", but y has ", y.size(1), " columns");
  }
  std::optional a = optional_argument(kOp, "a", std::move(a_tensor));
  const Index k = a ? a->with_dims(3, "[adapters, rank, K]").size(2) : b.size(2);
  if (a)
    a->with_shape(std::array{b.size(0), b.size(2), k}, "[adapters, rank, K]").with_dtype(y.dtype(), "y").apart_from(y);
  Argument x(kOp, "x", std::move(x_tensor));
  x.with_shape(std::array{tokens, k}, "[tokens, K]").with_dtype(y.dtype(), "y").dense_rows().apart_from(y);
  Argument adapters(kOp, "adapters", std::move(adapter_tensor));
  if (adapters.with_dims(1, "[tokens]").size(0) < tokens) {
    adapters.refuse(" has ", adapters.size(0), " entries, but y has ", tokens, " tokens");
  }

  const Lora lora = {
      .dtype = dtype,
      .adapter_count = b.size(0),
      .k = k,
      .rank = b.size(2),
      .n = b.size(1),
      .a = a ? stack_of(*a) : AdapterStack(),
      .b = stack_of(b),
      .adapters = adapters.as_integers(ScalarType::Long).apart_from(y).elements<const Index>().first(tokens),
      .x = {x.bytes(), x.stride(0)},
      .y = {y.bytes() + first_column * element_bytes(dtype), y.stride(0)},
  };
  run_and_record("cpu_ops::_add_lora", [context = current_context(), lora] { add_lora(context, lora); });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def("_add_lora(Tensor(a!) y, Tensor x, Tensor? a, Tensor b, Tensor adapters, int first_column) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) { m.impl("_add_lora", TORCH_BOX(&add_lora_op)); }

CPU_OPS_EXPORT(add_lora, "_add_lora", add_lora_op)

}  // namespace cpu_ops
