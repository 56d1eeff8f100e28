// A linear layer for each slice of a tensor: out[i] = x[i] * weight[i]^T. Latent attention has one for each head.
#include <array>
#include <vector>

#include "core/moe/grouped_gemm.h"
#include "torch/support/c_call.h"
#include "torch/support/recording.h"
#include "torch/support/registration.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

// The weights are stacked as the experts of an MoE are.
Tensor batched_linear_op(MaybeTensor given, Tensor x_tensor, Tensor weight_tensor, Index n) {
  constexpr const char* kOp = "batched_linear";
  const Context context = current_context();
  Argument x(kOp, "x", std::move(x_tensor));
  const Dtype dtype = x.with_dims(3, "[layers, tokens, K]").dense().float_dtype();
  const Index layers = x.size(0);
  const Index tokens = x.size(1);
  Argument bytes(kOp, "weight", std::move(weight_tensor));
  std::unique_ptr weight = open_weight(context, kOp, bytes.packed_bytes(), dtype);
  if (n < 1 || n > weight->shape().n) refuse(kOp, "n is ", n, ", but weight has ", weight->shape().n, " rows");
  const StackedLayer stack = checked_stack(context, kOp, "weight", {weight.get()}, layers, {dtype, n, x.size(2)}, {});

  Tensor out = output(kOp, std::move(given), std::array{layers, tokens, n}, x.dtype(), {&x, &bytes});
  std::vector<Index> row_starts(layers + 1);
  for (Index i = 0; i <= layers; ++i) row_starts[i] = i * tokens;
  const GroupedGemmPlan plan(context, stack, layers * tokens);
  run_and_record("cpu_ops::_batched_linear",
                 [context, plan, row_starts = std::move(row_starts), weight = std::move(weight), from = x.bytes(),
                  to = static_cast<std::byte*>(out.data_ptr())] {
                   plan.run(row_starts, from, to, context.workspace(plan.workspace_bytes()));
                 });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  define_with_out<batched_linear_op>(m, "_batched_linear", "Tensor x, Tensor weight, SymInt n");
}

CPU_OPS_EXPORT(batched_linear, "_batched_linear", batched_linear_op)

}  // namespace cpu_ops
