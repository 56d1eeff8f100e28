#include "core/linear.h"

#include <algorithm>
#include <optional>

#include "core/linear_plan.h"
#include "core/tasks.h"

namespace cpu_ops {
namespace {

// One worker's memory. Strides are odd multiples of a cache line, so that rows fall into different cache
// sets.
struct Scratch {
  Scratch(Arena& arena, const LinearPlan& plan, const Linear& call, const Kernels& kernels) {
    const Index element_bytes = kernels.element_bytes;
    // The up half of a gated weight may start inside a panel, and so reach into one more.
    sums.stride = ((call.gated ? 2 * plan.task_panels + 1 : plan.task_panels) | 1) * kPanel;
    sums.data = arena.take<float>(plan.task_rows * sums.stride);
    const Index left_bytes = kernels.linear.left_bytes;
    left.stride = (plan.block_depth * left_bytes / kCacheLine | 1) * kCacheLine / left_bytes;
    left.data = arena.take<std::byte>(plan.task_rows * left.stride * left_bytes);
    if (call.panels.data) return;
    panels.stride = plan.slice_depth * kPanel + kCacheLine / element_bytes;
    panels.data = arena.take<std::byte>(plan.slice_panels * panels.stride * element_bytes);
  }

  Rows<float> sums;
  Rows<std::byte> left;
  Rows<std::byte> panels;  // A slice of a plain weight, packed on the way. That is why the bits are the same.
};

// A rectangle of the weight, and where its sums go.
struct Slice {
  Interval panels;
  Interval depth;
  Index sums_column = 0;
};

class Task {
 public:
  Task(const Kernels& kernels, const Linear& call, const LinearPlan& plan, Arena arena, Index index)
      : kernels_(kernels.linear),
        bytes_(kernels.element_bytes),
        call_(call),
        plan_(plan),
        scratch_(arena, plan, call, kernels),
        rows_(task_rows(plan, call, index)),
        columns_(task_columns(plan, call, index)) {}

  void run() {
    const Index up_begin = call_.out_columns() + columns_.begin;
    const Interval gate = covering(columns_);
    const Interval up = covering({up_begin, up_begin + columns_.size()});
    const Index depth = call_.shape.depth;

    if (depth == 0) std::fill_n(scratch_.sums.data, rows_.size() * scratch_.sums.stride, 0.0F);
    for (Index k = 0; k < depth; k += plan_.block_depth) {
      const Interval block = {k, min(depth, k + plan_.block_depth)};
      sweep(gate, block, 0);
      if (call_.gated) sweep(up, block, gate.size() * kPanel);
    }
    // This worker most likely goes on with the columns next door.
    const Interval beside = {gate.end, min(gate.end + plan_.slice_panels, ceil_div(call_.shape.columns, kPanel))};
    enqueue({beside, {0, min(depth, plan_.slice_depth)}});

    const auto bias_at = [&](Index column) { return call_.bias ? call_.bias + column * bytes_ : nullptr; };
    kernels_.finish({
        .sums = {scratch_.sums.data, scratch_.sums.stride},
        .up = call_.gated ? scratch_.sums.data + gate.size() * kPanel + up_begin % kPanel : nullptr,
        .bias = bias_at(columns_.begin),
        .up_bias = call_.gated ? bias_at(up_begin) : nullptr,
        .activation = call_.activation,
        .scale = call_.out_scale,
        .residual = corner(call_.residual, columns_.begin),
        .out = corner(call_.out, columns_.begin),
        .rows = rows_.size(),
        .columns = columns_.size(),
    });
  }

 private:
  static Interval covering(Interval columns) { return {columns.begin / kPanel, ceil_div(columns.end, kPanel)}; }

  // The task's rows of a matrix, from `column` on.
  template <class Byte>
  [[nodiscard]] Rows<Byte> corner(Rows<Byte> matrix, Index column) const {
    if (matrix.data) matrix.data += (rows_.begin * matrix.stride + column) * bytes_;
    return matrix;
  }

  void sweep(Interval panels, Interval block, Index sums_column) {
    for (Index p = panels.begin; p < panels.end; p += plan_.slice_panels) {
      for (Index k = block.begin; k < block.end; k += plan_.slice_depth) {
        enqueue({{p, min(panels.end, p + plan_.slice_panels)},
                 {k, min(block.end, k + plan_.slice_depth)},
                 sums_column + (p - panels.begin) * kPanel});
      }
    }
  }

  // A slice is computed once the one after it is known.
  void enqueue(const Slice& next) {
    if (pending_) compute(*pending_, plan_.prefetch && next.panels.size() > 0 ? memory_of(next) : Prefetch{});
    pending_ = next;
  }

  [[nodiscard]] Index columns_of(const Slice& slice) const {
    return min(slice.panels.end * kPanel, call_.shape.columns) - slice.panels.begin * kPanel;
  }

  [[nodiscard]] Prefetch memory_of(const Slice& slice) const {
    const Index depth = slice.depth.size();
    if (const auto [data, stride] = call_.panels; data) {
      return {data + (slice.panels.begin * stride + slice.depth.begin * kPanel) * bytes_, depth * kPanel * bytes_,
              slice.panels.size(), stride * bytes_};
    }
    const auto [data, row_stride, column_stride] = call_.plain;
    const std::byte* const first =
        data + (slice.panels.begin * kPanel * row_stride + slice.depth.begin * column_stride) * bytes_;
    return column_stride == 1 ? Prefetch{first, depth * bytes_, columns_of(slice), row_stride * bytes_}
                              : Prefetch{first, columns_of(slice) * bytes_, depth, column_stride * bytes_};
  }

  void compute(const Slice& slice, Prefetch next) {
    const Index block = round_down(slice.depth.begin, plan_.block_depth);
    if (block != staged_) {
      kernels_.stage(corner(call_.x, block), rows_.size(), min(plan_.block_depth, call_.shape.depth - block),
                     scratch_.left);
      staged_ = block;
    }

    Product product = {
        .left = {scratch_.left.data + (slice.depth.begin - block) * kernels_.left_bytes, scratch_.left.stride},
        .right = {memory_of(slice).data, call_.panels.stride},
        .sums = {scratch_.sums.data + slice.sums_column, scratch_.sums.stride},
        .rows = rows_.size(),
        .panels = slice.panels.size(),
        .depth = slice.depth.size(),
        .accumulate = slice.depth.begin > 0,
        .next = next,
    };
    if (call_.panels.data) return kernels_.multiply(product);

    const Matrix weight = {product.right.data, call_.plain.row_stride, call_.plain.column_stride};
    if (plan_.in_place && columns_of(slice) % kPanel == 0 && product.depth % kPlainDepth == 0) {
      return kernels_.multiply_plain(product, weight);
    }
    // Packing takes about as long as multiplying three rows, and does its share of the prefetching.
    next.rows = next.rows * 3 / (3 + product.rows);
    product.next.rows -= next.rows;
    if (next.data) product.next.data += next.rows * next.stride_bytes;
    kernels_.pack(weight, columns_of(slice), product.depth, scratch_.panels, next);
    product.right = {scratch_.panels.data, scratch_.panels.stride};
    kernels_.multiply(product);
  }

  const LinearKernels& kernels_;
  Index bytes_;
  const Linear& call_;
  const LinearPlan& plan_;
  Scratch scratch_;
  Interval rows_;
  Interval columns_;
  Index staged_ = -1;  // Where the block in scratch_.left starts.
  std::optional<Slice> pending_;
};

}  // namespace

void linear(const Context& context, const Linear& call) {
  if (call.rows == 0 || call.out_columns() == 0) return;
  const Kernels& kernels = context.kernels(call.shape.dtype);
  const LinearPlan plan = plan_linear(context, call);
  const Index bytes = scratch_bytes<Scratch>(plan, call, kernels);
  std::byte* const workspace = context.workspace(plan.workers * bytes);
  run_ranged(context, plan.row_tasks * plan.column_tasks, plan.workers, [&](Index task, Index worker) {
    Task(kernels, call, plan, Arena(workspace + worker * bytes), task).run();
  });
}

}  // namespace cpu_ops
