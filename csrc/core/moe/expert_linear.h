// One projection of the experts by itself:
//
//   out[t * top_k + j] = expert_e(x[t]), where e = ids[t, j], or zeros if that is -1
//
// It is for the layers that moe.h cannot fuse: those with adapters, and those whose gate and up differ in type.
#pragma once

#include "core/moe/grouped_gemm.h"

namespace cpu_ops {

struct ExpertLinearBuffers {
  Rows<const std::byte> x;            // [tokens, K]
  const std::int32_t* ids = nullptr;  // [tokens, top_k]
  std::byte* out = nullptr;           // [tokens * top_k, N]
};

class ExpertLinearPlan {
 public:
  // The layer's memory must outlive the plan.
  ExpertLinearPlan(const Context& context, const StackedLayer& stack, Index tokens, Index top_k);

  [[nodiscard]] Index workspace_bytes() const { return workspace_bytes_; }

  // Refuses a bad id before it writes anything. Otherwise it allocates nothing.
  void run(const ExpertLinearBuffers& buffers, std::byte* workspace) const;

 private:
  struct Workspace;

  Context context_;
  WeightShape shape_;
  Index experts_;
  Index top_k_;
  Index rows_;
  GroupedGemmPlan gemm_;
  Index workspace_bytes_;
};

}  // namespace cpu_ops
