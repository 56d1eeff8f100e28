#include "core/moe/expert_linear.h"

#include <cstring>

#include "core/moe/sorting.h"

namespace cpu_ops {

struct ExpertLinearPlan::Workspace {
  Workspace(Arena& arena, const ExpertLinearPlan& plan)
      : by_expert(arena, plan.experts_),
        row_of(arena.take<Index>(plan.rows_)),
        inputs(arena.take<std::byte>(plan.rows_ * plan.shape_.k * element_bytes(plan.shape_.dtype))),
        outputs(arena.take<std::byte>(plan.rows_ * plan.shape_.n * element_bytes(plan.shape_.dtype))),
        gemm(arena.take<std::byte>(plan.gemm_.workspace_bytes())) {}

  ExpertSort by_expert;
  Index* row_of;  // For each entry of `ids`, its row in the next two, or -1.
  std::byte* inputs;
  std::byte* outputs;
  std::byte* gemm;
};

ExpertLinearPlan::ExpertLinearPlan(const Context& context, const StackedLayer& stack, Index tokens, Index top_k)
    : context_(context),
      shape_(stack.first_expert.shape),
      experts_(stack.experts),
      top_k_(top_k),
      rows_(tokens * top_k),
      gemm_(context, stack, rows_),
      workspace_bytes_(bytes_of<Workspace>(*this)) {}

void ExpertLinearPlan::run(const ExpertLinearBuffers& buffers, std::byte* workspace) const {
  const std::span ids(buffers.ids, rows_);
  check_ids("expert_linear", ids, top_k_, experts_);
  if (rows_ == 0) return;
  Arena arena(workspace);
  const Workspace memory(arena, *this);
  const Index bytes = element_bytes(shape_.dtype);
  const Index in_bytes = shape_.k * bytes;
  const Index out_bytes = shape_.n * bytes;

  const std::span row_starts = memory.by_expert.sort(ids, [&](Index i, Index row) { memory.row_of[i] = row; });
  copy_in_parallel(context_, rows_, shape_.k, [&](Index i) {
    const std::byte* const x = buffers.x.data + i / top_k_ * buffers.x.stride * bytes;
    if (const Index row = memory.row_of[i]; row >= 0) std::memcpy(memory.inputs + row * in_bytes, x, in_bytes);
  });
  gemm_.run(row_starts, memory.inputs, memory.outputs, memory.gemm);
  copy_in_parallel(context_, rows_, shape_.n, [&](Index i) {
    std::byte* const out = buffers.out + i * out_bytes;
    if (const Index row = memory.row_of[i]; row >= 0) {
      std::memcpy(out, memory.outputs + row * out_bytes, out_bytes);
    } else {
      std::memset(out, 0, out_bytes);
    }
  });
}

}  // namespace cpu_ops
