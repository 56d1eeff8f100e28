// A task of a linear layer on quantised weights.
#pragma once

#include <algorithm>

#include "core/linear_task.h"

namespace cpu_ops {

class QuantizedTask final : public LinearTask {
 public:
  QuantizedTask(Arena& arena, const Context& context, const Linear& call, const LinearPlan& plan, const RowFacts& facts)
      : LinearTask(arena, context, call, plan, facts),
        quantized_(kernels_for(context, call.weight.quantized->scheme, call.shape.dtype)),
        partial_(arena.take<float>(plan.task_rows * sums_.stride)) {
    totals_.stride = plan.block_depth / kChunk + 1;
    totals_.data = arena.take<std::int32_t>(plan.task_rows * totals_.stride);
  }

 private:
  // A slice at the top of its panels brings in their records too.
  [[nodiscard]] Prefetch memory_of(const Slice& slice) const override {
    const auto& [scheme, layout, panels] = *slice.weight->quantized;
    const Index depth_bytes = scheme.code == Code::kInt4 ? kPanel / 2 : kPanel;
    const Index begin = slice.depth.begin == 0 ? 0 : layout.codes_at + slice.depth.begin * depth_bytes;
    const Index end = layout.codes_at + slice.depth.end * depth_bytes;
    return {panels + slice.panels.begin * layout.panel_bytes + begin, end - begin, slice.panels.size(),
            layout.panel_bytes};
  }

  void stage(Interval block) override {
    if (facts_.input_scales) {
      return quantized_.quantize({
          .in = corner(call_.x, block.begin),
          .scaling = norm_from(block.begin),
          .scales = facts_.input_scales + rows_.begin,
          .zero_points = facts_.input_zero_points + rows_.begin,
          .left = left_,
          .totals = totals_,
          .rows = rows_.size(),
          .depth = block.size(),
      });
    }
    LinearTask::stage(block);
    const Index padding = round_up(block.size(), kChunk) - block.size();
    for (Index r = 0; r < rows_.size() && padding > 0; ++r) {
      std::fill_n(left_.data + (r * left_.stride + block.size()) * plan_.left_bytes, padding * plan_.left_bytes,
                  std::byte{0});
    }
  }

  void multiply(const Slice& slice, Index into_block, Prefetch next) override {
    const auto& [scheme, layout, panels] = *slice.weight->quantized;
    for (Index r = 0; r < rows_.size() && slice.depth.begin == 0; ++r) {
      std::fill_n(sums_.data + r * sums_.stride + slice.sums_column, slice.panels.size() * kPanel, 0.0F);
    }
    quantized_.multiply({
        .layout = &layout,
        .left = {left_.data + into_block * plan_.left_bytes, left_.stride},
        .left_totals = {totals_.data + into_block / kChunk, totals_.stride},
        .left_zero_points = scheme.inputs == Inputs::kInt8Asymmetric ? facts_.input_zero_points + rows_.begin : nullptr,
        .right = panels + slice.panels.begin * layout.panel_bytes,
        .sums = {sums_.data + slice.sums_column, sums_.stride},
        .partial = partial_ + slice.sums_column,
        .rows = rows_.size(),
        .panels = slice.panels.size(),
        .begin = slice.depth.begin,
        .end = round_up(slice.depth.end, kChunk),
        .next = next,
    });
  }

  const QuantizedKernels& quantized_;
  float* partial_;
  Rows<std::int32_t> totals_;
};

}  // namespace cpu_ops
