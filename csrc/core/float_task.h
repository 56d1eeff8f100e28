// A task of a linear layer on float weights, packed, compressed or plain.
#pragma once

#include "core/linear_task.h"

namespace cpu_ops {

class FloatTask final : public LinearTask {
 public:
  FloatTask(Arena& arena, const Context& context, const Linear& call, const LinearPlan& plan, const RowFacts& facts)
      : LinearTask(arena, context, call, plan, facts), context_(context) {
    if (call.weight.panels.data && !call.is_compressed()) return;
    panels_.stride = plan.slice_depth * kPanel + kCacheLine / bytes_;
    panels_.data = arena.take<std::byte>(plan.slice_panels * panels_.stride * bytes_);
  }

 private:
  [[nodiscard]] Index columns_of(const Slice& slice) const {
    return min(slice.panels.end * kPanel, call_.shape.columns) - slice.panels.begin * kPanel;
  }

  [[nodiscard]] Prefetch memory_of(const Slice& slice) const override {
    if (slice.weight->compressed) return slice.weight->compressed->memory_of(slice.panels.begin, slice.depth);
    const Index depth = slice.depth.size();
    if (const auto [data, stride] = slice.weight->panels; data) {
      return {data + (slice.panels.begin * stride + slice.depth.begin * kPanel) * bytes_, depth * kPanel * bytes_,
              slice.panels.size(), stride * bytes_};
    }
    const auto [data, row_stride, column_stride] = slice.weight->plain;
    const std::byte* const first =
        data + (slice.panels.begin * kPanel * row_stride + slice.depth.begin * column_stride) * bytes_;
    return column_stride == 1 ? Prefetch{first, depth * bytes_, columns_of(slice), row_stride * bytes_}
                              : Prefetch{first, columns_of(slice) * bytes_, depth, column_stride * bytes_};
  }

  void multiply(const Slice& slice, Index into_block, Prefetch next) override {
    Product product = {
        .left = {left_.data + into_block * kernels_.left_bytes, left_.stride},
        .right = {memory_of(slice).data, slice.weight->panels.stride},
        .sums = {sums_.data + slice.sums_column, sums_.stride},
        .rows = rows_.size(),
        .panels = slice.panels.size(),
        .depth = slice.depth.size(),
        .accumulate = slice.depth.begin > 0,
        .next = next,
    };
    if (slice.weight->panels.data) return kernels_.multiply(product);

    const Matrix plain = {product.right.data, slice.weight->plain.row_stride, slice.weight->plain.column_stride};
    product.right = {panels_.data, panels_.stride};
    if (const std::optional<CompressedWeight>& weight = slice.weight->compressed) {
      return context_.isa->compressed.multiply(product, weight->slice(slice.panels.begin, slice.depth.begin),
                                               panels_.data);
    }
    if (plan_.in_place && columns_of(slice) % kPanel == 0 && product.depth % kPlainDepth == 0) {
      return kernels_.multiply_plain(product, plain);
    }
    // Packing takes about as long as multiplying three rows, and does its share of the prefetching.
    next.rows = next.rows * 3 / (3 + product.rows);
    product.next.rows -= next.rows;
    if (next.data) product.next.data += next.rows * next.stride_bytes;
    kernels_.pack(plain, columns_of(slice), product.depth, panels_, next);
    kernels_.multiply(product);
  }

  const Context& context_;
  Rows<std::byte> panels_;  // A slice, packed or expanded on the way. That is why the bits are the same.
};

}  // namespace cpu_ops
