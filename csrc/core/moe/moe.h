// Prepares and runs a mixture of experts (MoE), in which each expert is an MLP:
//
//   out[t] = the sum over j of weights[t, j] * down_e(gate_up_e(x[t])), where e = ids[t, j]
//
// A token's result does not depend on the other tokens: that holds for both linear layers, and the sum is in order of
// j.
#pragma once

#include "core/moe/grouped_gemm.h"

namespace cpu_ops {

// Each projection holds all experts, stacked as StackedLayer describes.
struct MoeLayer {
  Dtype dtype = Dtype::kFloat32;
  Index experts = 0;
  Index top_k = 0;  // The experts that each token is sent to.
  Index hidden_size = 0;
  Index intermediate_size = 0;
  Projection gate_up;  // [gate_up_rows(), hidden_size] for each expert.
  Projection down;     // [hidden_size, intermediate_size] for each expert.
  Activation activation = Activation::kSilu;

  [[nodiscard]] bool is_gated() const { return activation != Activation::kSquaredRelu; }
  [[nodiscard]] Index gate_up_rows() const { return (is_gated() ? 2 : 1) * intermediate_size; }
};

struct MoeBuffers {
  Rows<const std::byte> x;            // [tokens, hidden_size]
  const std::int32_t* ids = nullptr;  // [tokens, top_k]. An id of -1, for an expert on another rank, is skipped.
  const float* weights = nullptr;     // [tokens, top_k]
  std::byte* out = nullptr;           // [tokens, hidden_size]
};

// Refuses weights that do not have the layer's shape and dtype.
void check_weights(const Context& context, const MoeLayer& layer);

// A layer, prepared for a number of tokens and for any routing of them. It is immutable.
class MoePlan {
 public:
  // Calls check_weights(). The layer's memory must outlive the plan.
  MoePlan(const Context& context, const MoeLayer& layer, Index tokens);

  // This stops growing with the tokens once they give each expert Tuning::moe_rows_per_expert.
  [[nodiscard]] Index workspace_bytes() const { return workspace_bytes_; }

  // Refuses a bad id before it writes anything. Otherwise it allocates nothing.
  void run(const MoeBuffers& buffers, std::byte* workspace) const;

 private:
  struct Workspace;

  void run_batch(const MoeBuffers& buffers, Interval tokens, const Workspace& memory) const;

  Context context_;
  MoeLayer layer_;
  Index tokens_;
  Index batch_tokens_;  // The most tokens that go through the layers together.
  GroupedGemmPlan gate_up_;
  GroupedGemmPlan down_;
  Index workspace_bytes_;
};

// Prepares and runs, in the context's workspace.
void moe(const Context& context, const MoeLayer& layer, Index tokens, const MoeBuffers& buffers);

}  // namespace cpu_ops
