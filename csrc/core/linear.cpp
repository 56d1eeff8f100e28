#include "core/linear.h"

#include <algorithm>
#include <cmath>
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
    if (call.weight.panels.data) return;
    panels.stride = plan.slice_depth * kPanel + kCacheLine / element_bytes;
    panels.data = arena.take<std::byte>(plan.slice_panels * panels.stride * element_bytes);
  }

  Rows<float> sums;
  Rows<std::byte> left;
  Rows<std::byte> panels;  // A slice of a plain weight, packed on the way. That is why the bits are the same.
};

// A rectangle of the weight, and where its sums go.
struct Slice {
  const Weight* weight = nullptr;
  Interval panels;
  Interval depth;
  Index sums_column = 0;
};

class Task {
 public:
  Task(const Kernels& kernels, const Linear& call, const LinearPlan& plan, const float* row_scales, Arena arena,
       Index index)
      : kernels_(kernels.linear),
        bytes_(kernels.element_bytes),
        call_(call),
        plan_(plan),
        row_scales_(row_scales),
        scratch_(arena, plan, call, kernels),
        rows_(task_rows(plan, call, index)),
        columns_(task_columns(plan, call, index)) {}

  void run() {
    const Weight& up_weight = call_.up ? *call_.up : call_.weight;
    const Index up_begin = (call_.up ? 0 : call_.out_columns()) + columns_.begin;
    const Interval gate = covering(columns_);
    const Interval up = covering({up_begin, up_begin + columns_.size()});
    const Index depth = call_.shape.depth;

    if (depth == 0) std::fill_n(scratch_.sums.data, rows_.size() * scratch_.sums.stride, 0.0F);
    for (Index k = 0; k < depth; k += plan_.block_depth) {
      const Interval block = {k, min(depth, k + plan_.block_depth)};
      sweep(call_.weight, gate, block, 0);
      if (call_.gated) sweep(up_weight, up, block, gate.size() * kPanel);
    }
    // This worker most likely goes on with the columns next door.
    const Interval beside = {gate.end, min(gate.end + plan_.slice_panels, ceil_div(call_.shape.columns, kPanel))};
    enqueue({&call_.weight, beside, {0, min(depth, plan_.slice_depth)}});

    const auto bias_at = [&](const Weight& of, Index column) { return of.bias ? of.bias + column * bytes_ : nullptr; };
    kernels_.finish({
        .sums = {scratch_.sums.data, scratch_.sums.stride},
        .up = call_.gated ? scratch_.sums.data + gate.size() * kPanel + up_begin % kPanel : nullptr,
        .bias = bias_at(call_.weight, columns_.begin),
        .up_bias = call_.gated ? bias_at(up_weight, up_begin) : nullptr,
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

  void sweep(const Weight& weight, Interval panels, Interval block, Index sums_column) {
    for (Index p = panels.begin; p < panels.end; p += plan_.slice_panels) {
      for (Index k = block.begin; k < block.end; k += plan_.slice_depth) {
        enqueue({&weight,
                 {p, min(panels.end, p + plan_.slice_panels)},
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

  void stage(Index block) {
    const Index depth = min(plan_.block_depth, call_.shape.depth - block);
    staged_ = block;
    if (!call_.norm.weight) return kernels_.stage(corner(call_.x, block), rows_.size(), depth, scratch_.left);
    const Scaling scaling = {row_scales_ + rows_.begin, call_.norm.weight + block * bytes_};
    kernels_.stage_scaled(corner(call_.x, block), rows_.size(), depth, scaling, scratch_.left);
  }

  void compute(const Slice& slice, Prefetch next) {
    const Index block = round_down(slice.depth.begin, plan_.block_depth);
    if (block != staged_) stage(block);

    Product product = {
        .left = {scratch_.left.data + (slice.depth.begin - block) * kernels_.left_bytes, scratch_.left.stride},
        .right = {memory_of(slice).data, slice.weight->panels.stride},
        .sums = {scratch_.sums.data + slice.sums_column, scratch_.sums.stride},
        .rows = rows_.size(),
        .panels = slice.panels.size(),
        .depth = slice.depth.size(),
        .accumulate = slice.depth.begin > 0,
        .next = next,
    };
    if (slice.weight->panels.data) return kernels_.multiply(product);

    const Matrix weight = {product.right.data, slice.weight->plain.row_stride, slice.weight->plain.column_stride};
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
  const float* row_scales_;  // Of the norm.
  Scratch scratch_;
  Interval rows_;
  Interval columns_;
  Index staged_ = -1;  // Where the block in scratch_.left starts.
  std::optional<Slice> pending_;
};

// What the norm multiplies each row by.
void find_row_scales(const Context& context, const Linear& call, float* scales) {
  constexpr Index kElementsPerWorker = 1 << 16;
  constexpr Index kTaskRows = kCacheLine / sizeof(float);
  const Kernels& kernels = context.kernels(call.shape.dtype);
  const Index depth = call.shape.depth;
  const Index workers = workers_for(context, call.rows * depth, kElementsPerWorker);
  run_ranged(context, ceil_div(call.rows, kTaskRows), workers, [&](Index task, Index) {
    for (Index r = task * kTaskRows; r < min(call.rows, (task + 1) * kTaskRows); ++r) {
      const float squares = kernels.linear.sum_squares(call.x.data + r * call.x.stride * kernels.element_bytes, depth);
      scales[r] = 1 / std::sqrt(squares / static_cast<float>(depth) + call.norm.eps);
    }
  });
}

}  // namespace

void linear(const Context& context, const Linear& call) {
  if (call.rows == 0 || call.out_columns() == 0 || context.checks_only) return;
  const Kernels& kernels = context.kernels(call.shape.dtype);
  const LinearPlan plan = plan_linear(context, call);
  const Index bytes = scratch_bytes<Scratch>(plan, call, kernels);
  const Index scale_bytes = call.norm.weight ? call.rows * Index{sizeof(float)} : 0;
  std::byte* const workspace = context.workspace(plan.workers * bytes + scale_bytes);
  auto* const row_scales = reinterpret_cast<float*>(workspace + plan.workers * bytes);
  if (call.norm.weight) find_row_scales(context, call, row_scales);
  run_ranged(context, plan.row_tasks * plan.column_tasks, plan.workers, [&](Index task, Index worker) {
    Task(kernels, call, plan, row_scales, Arena(workspace + worker * bytes), task).run();
  });
}

}  // namespace cpu_ops
