#include "core/linear.h"

#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>

#include "buffer.h"
#include "core/linear_plan.h"
#include "harness.h"

namespace cpu_ops::test {
namespace {

enum class Layout : std::uint8_t { kPacked, kRows, kPageRows, kColumns, kScattered };
constexpr Layout kPlainLayouts[] = {Layout::kRows, Layout::kPageRows, Layout::kColumns, Layout::kScattered};

double activate(Activation activation, double x) {
  switch (activation) {
    case Activation::kRelu: return x < 0 ? 0 : x;
    case Activation::kSilu: return x / (1 + std::exp(-x));
    case Activation::kGelu: return x * std::erfc(-x / std::sqrt(2)) / 2;
    case Activation::kGeluTanh: return x / (1 + std::exp(-2 * std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    default: return x;
  }
}

struct Layer {
  Dtype dtype;
  Index rows;
  Index columns;
  Index depth;
  Activation activation = Activation::kNone;
  bool gated = false;
  bool extras = false;  // Bias, scale and residual.
  Index width = gated ? columns / 2 : columns;
  Buffer x = Buffer::random(dtype, rows* depth);
  Buffer weight = Buffer::random(dtype, columns* depth);
  Buffer bias = Buffer::random(dtype, columns);
  Buffer residual = Buffer::random(dtype, rows* width);

  [[nodiscard]] Buffer run(const Context& context, Layout layout, Interval part) const {
    Index row_stride = depth;
    Index column_stride = 1;
    if (layout == Layout::kPageRows) row_stride = round_up(depth + 1, 2048);
    if (layout == Layout::kColumns) std::tie(row_stride, column_stride) = std::pair(1, columns);
    if (layout == Layout::kScattered) std::tie(row_stride, column_stride) = std::pair(2 * depth + 3, 2);
    const Buffer stored(dtype, columns * depth == 0 ? 0 : (columns - 1) * row_stride + (depth - 1) * column_stride + 1);
    for (Index n = 0; n < columns; ++n) {
      for (Index k = 0; k < depth; ++k) stored.set_bits(n * row_stride + k * column_stride, weight.bits(n * depth + k));
    }

    const Buffer out(dtype, part.size() * width);
    Linear call = {
        .shape = {dtype, columns, depth},
        .rows = part.size(),
        .x = {x.at(part.begin * depth), depth},
        .weight = {.plain = {stored.at(), row_stride, column_stride}, .bias = extras ? bias.at() : nullptr},
        .activation = activation,
        .gated = gated,
        .out_scale = extras ? 0.75F : 1,
        .residual = {extras ? residual.at(part.begin * width) : nullptr, width},
        .out = {out.at(), width},
    };
    const std::size_t bytes = layout == Layout::kPacked ? packed_bytes(context, call.shape) : 0;
    const Guarded packed(static_cast<Index>(bytes));
    if (layout == Layout::kPacked) {
      pack_weight(context, call.shape, std::exchange(call.weight.plain, {}), packed.data());
      call.weight.panels = open_packed(context, "linear", {packed.data(), bytes}).panels;
    }
    linear(context, call);
    return out;
  }

  [[nodiscard]] Buffer run(const Context& context, Layout layout = Layout::kPacked) const {
    return run(context, layout, {0, rows});
  }

  // Elements that are further from the float64 result than float32 sums and one rounding can explain.
  [[nodiscard]] Index count_wrong(const Buffer& out) const {
    const std::vector<double> left = x.values();
    const std::vector<double> right = weight.values();
    const auto sum = [&](Index r, Index n) {
      double value = extras ? bias[n] : 0;
      double magnitude = std::abs(value);
      for (Index k = 0; k < depth; ++k) {
        value += left[r * depth + k] * right[n * depth + k];
        magnitude += std::abs(left[r * depth + k] * right[n * depth + k]);
      }
      return std::pair(value, magnitude * (2 * std::sqrt(depth) + 8) * 0x1p-24);
    };
    Index wrong = 0;
    for (Index i = 0; i < rows * width; ++i) {
      auto [value, slack] = sum(i / width, i % width);
      value = activate(activation, value);
      slack *= 1.2;  // No activation is steeper.
      if (gated) {
        const auto [up, up_slack] = sum(i / width, width + i % width);
        slack = slack * std::abs(up) + up_slack * std::abs(value);
        value *= up;
      }
      if (extras) value = value * 0.75 + residual[i];
      slack += std::abs(value) * 0x1p-24;
      wrong += std::abs(out[i] - value) <= slack + half_step(dtype, std::abs(value) + slack) ? 0 : 1;
    }
    return wrong;
  }

  void check(const Context& context) const {
    const Buffer out = run(context);
    CHECK(count_wrong(out) == 0, static_cast<int>(dtype), rows, columns, depth);
    for (const Layout layout : kPlainLayouts) {
      CHECK(run(context, layout).same_as(out), static_cast<int>(dtype), rows, columns, depth, static_cast<int>(layout));
    }
  }
};

TEST(every_tile_shape_is_right_in_every_layout) {
  for (const Dtype dtype : kAllDtypes) {
    const LinearKernels& kernels = context.kernels(dtype).linear;
    for (Index rows = 0; rows <= 2 * kernels.tile_rows + 1; ++rows) {
      for (Index panels = 1; panels <= kernels.tile_panels(max(rows, 1)) + 1; ++panels) {
        Layer{dtype, rows, panels * kPanel, 16}.check(context);
        for (const Index edge : {-1, 1}) Layer{dtype, rows, panels * kPanel + edge, 11 + edge * 2}.check(context);
      }
    }
  }
}

TEST(every_short_depth_and_width_is_right) {
  for (const Dtype dtype : kAllDtypes) {
    for (Index size = 0; size <= 34; ++size) {
      for (const Index rows : {1, 7}) {
        Layer{dtype, rows, 32, size}.check(context);
        Layer{dtype, rows, size, 8, Activation::kNone, false, true}.check(context);
      }
    }
  }
}

TEST(slices_blocks_and_tasks_meet_at_their_edges) {
  Context small = with_threads(context, 3);
  small.caches = plausible({16 << 10, 128 << 10});
  for (const Dtype dtype : kAllDtypes) {
    for (const Index edge : {-1, 0, 1}) {
      if (quick() && edge != static_cast<Index>(dtype) - 1) continue;
      Layer{dtype, 96 + edge, 16, 128 + edge}.check(small);
      Layer{dtype, 16 + edge, 17, 768 + edge}.check(small);
      Layer{dtype, 2 + edge, 1024 + edge, 72}.check(small);
      Layer{dtype, 2, 32, 1024 + 8 * edge}.check(small);
      if (quick()) continue;
      Layer{dtype, 1, 80 + edge, 12288 + edge}.check(small);
      Layer{dtype, 192 + edge, 512 + edge, 300}.check(small);
    }
  }
}

TEST(epilogues_are_right_wherever_the_gate_ends) {
  for (const Dtype dtype : kAllDtypes) {
    for (int activation = 0; activation < kActivations; ++activation) {
      Layer{dtype, 3, 37, 24, static_cast<Activation>(activation), false, true}.check(context);
      for (const Index half : {1, 15, 16, 17, 530}) {
        Layer{dtype, 2, 2 * half, 8, static_cast<Activation>(activation), true, half % 2 == 0}.check(context);
      }
    }
  }
}

TEST(a_row_is_the_same_alone_in_a_batch_and_on_any_machine) {
  for (const Dtype dtype : kAllDtypes) {
    const Layer layer = {dtype, quick() ? 15 : 101, 140, 333, Activation::kSilu, true, true};
    const Buffer batch = layer.run(context);
    for (const Interval part : {Interval{0, 1}, {3, 5}, {2, 5}, {6, 14}}) {
      CHECK(layer.run(context, Layout::kPacked, part).same_as(batch, part.begin * layer.width), part.begin);
    }
    for (const Index threads : {2, 3, 7}) CHECK(layer.run(with_threads(context, threads)).same_as(batch), threads);
    for (const Index l2 : {0, -1, 1, 4 << 20, 512 << 20}) {
      Context other = context;
      other.caches = plausible({l2 / 16, l2});
      CHECK(layer.run(other).same_as(batch), l2);
    }
  }
}

TEST(a_separate_up_weight_gives_the_bits_of_a_merged_one) {
  for (const Dtype dtype : kAllDtypes) {
    for (const Index rows : {1, 7}) {
      const Layer layer = {dtype, rows, 2 * 83, 40, Activation::kSilu, true, true};
      const auto half = [&](Index i) {
        return Weight{.plain = {layer.weight.at(i * 83 * 40), 40, 1}, .bias = layer.bias.at(i * 83)};
      };
      const Buffer out(dtype, rows * 83);
      linear(context, {.shape = {dtype, 83, 40},
                       .rows = rows,
                       .x = {layer.x.at(), 40},
                       .weight = half(0),
                       .activation = Activation::kSilu,
                       .gated = true,
                       .up = half(1),
                       .out_scale = 0.75F,
                       .residual = {layer.residual.at(), 83},
                       .out = {out.at(), 83}});
      CHECK(out.same_as(layer.run(context)), rows);
    }
  }
}

// Against an identity matrix, the layer gives the norm alone.
TEST(the_norm_is_right_at_every_depth) {
  Context small = with_threads(context, 3);
  small.caches = plausible({16 << 10, 128 << 10});
  for (const Dtype dtype : kAllDtypes) {
    for (const auto& [rows, depth] : {std::pair<Index, Index>{1, 1}, {2, 15}, {3, 65}, {quick() ? 17 : 100, 161}}) {
      const Buffer x = Buffer::random(dtype, rows * depth);
      const Buffer norm = Buffer::random(dtype, depth);
      const Buffer identity(dtype, depth * depth);
      for (Index i = 0; i < depth * depth; ++i) identity.set(i, i % (depth + 1) == 0 ? 1 : 0);
      const Buffer out(dtype, rows * depth);
      linear(small, {.shape = {dtype, depth, depth},
                     .rows = rows,
                     .x = {x.at(), depth},
                     .norm = {norm.at(), 0.25F},
                     .weight = {.plain = {identity.at(), depth, 1}},
                     .out = {out.at(), depth}});
      for (Index r = 0; r < rows; ++r) {
        double mean_square = 0;
        for (Index k = 0; k < depth; ++k) mean_square += std::pow(x[r * depth + k], 2) / static_cast<double>(depth);
        for (Index k = 0; k < depth; ++k) {
          const double value = x[r * depth + k] / std::sqrt(mean_square + 0.25) * norm[k];
          const double slack = std::abs(value) * 0x1p-20;
          CHECK(std::abs(out[r * depth + k] - value) <= slack + half_step(dtype, std::abs(value) + slack), depth, r, k);
        }
      }
    }
  }
}

TEST(the_tolerance_notices_one_step_and_one_term) {
  for (const Dtype dtype : kAllDtypes) {
    const Layer layer = {dtype, 1, 16, 64};
    layer.x.set(5, 1);
    const Buffer out = layer.run(context);
    layer.x.set(5, 0.75);
    CHECK(layer.count_wrong(out) >= 12);
    layer.x.set(5, 1);
    if (dtype == Dtype::kFloat32) continue;
    for (Index i = 0; i < out.size(); ++i) out.set_bits(i, out.bits(i) + 2);
    CHECK(layer.count_wrong(out) >= 12);
  }
}

TEST(unpacking_returns_every_bit) {
  for (const Dtype dtype : kAllDtypes) {
    const WeightShape shape = {dtype, 35, 27};
    const Buffer weight(dtype, shape.columns * shape.depth);
    for (Index i = 0; i < weight.size(); ++i) weight.set_bits(i, static_cast<std::uint32_t>(i) * 2654435761U);
    const std::size_t bytes = packed_bytes(context, shape);
    const Guarded packed(static_cast<Index>(bytes));
    pack_weight(context, shape, {weight.at(), shape.depth, 1}, packed.data());

    std::vector<Index> rows(shape.columns);
    std::iota(rows.begin(), rows.end(), 0);
    const Buffer out(dtype, weight.size());
    unpack_rows(context, open_packed(context, "unpack", {packed.data(), bytes}), rows, out.at());
    CHECK(out.same_as(weight));
    CHECK(refusal([&] { open_packed(context, "linear", {packed.data(), bytes - 1}); }).find("its layout takes") !=
          std::string::npos);
  }
}

TEST(tasks_cover_the_output_once_with_bounded_scratch) {
  for (const Index threads : {1, 2, 7, 64}) {
    for (const Index rows : {1, 5, 97, 100000}) {
      const Linear call = {
          .shape = {Dtype::kBFloat16, 4100, 1 << 20}, .rows = rows, .weight = {.plain = {nullptr, 1 << 20, 1}}};
      const LinearPlan plan = plan_linear(with_threads(context, threads), call);
      Index covered = 0;
      for (Index task = 0; task < plan.row_tasks * plan.column_tasks; ++task) {
        const Index height = task_rows(plan, call, task).size();
        const Index width = task_columns(plan, call, task).size();
        CHECK(height > 0 && height <= plan.task_rows && width > 0 && width <= plan.task_panels * kPanel);
        covered += height * width;
      }
      CHECK(covered == rows * call.shape.columns && plan.workers <= threads && plan.workers > threads / 2);
      CHECK(plan.task_rows * plan.block_depth * 4 <= context.caches.l2);
    }
  }
}

}  // namespace
}  // namespace cpu_ops::test
