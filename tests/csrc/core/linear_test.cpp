#include "core/linear/linear.h"

#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>

#include "buffer.h"
#include "core/weights/plain.h"
#include "harness.h"
#include "weights.h"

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
  Index k;
  Activation activation = Activation::kNone;
  bool gated = false;
  bool extras = false;  // Bias, scale and residual.
  Index width = gated ? columns / 2 : columns;
  Buffer x = Buffer::random(dtype, rows* k);
  Buffer weight = Buffer::random(dtype, columns* k);
  Buffer bias = Buffer::random(dtype, columns);
  Buffer residual = Buffer::random(dtype, rows* width);

  [[nodiscard]] Buffer run(const Context& context, Layout layout, Interval part) const {
    Index row_stride = k;
    Index column_stride = 1;
    if (layout == Layout::kPageRows) row_stride = round_up(k + 1, 2048);
    if (layout == Layout::kColumns) std::tie(row_stride, column_stride) = std::pair(1, columns);
    if (layout == Layout::kScattered) std::tie(row_stride, column_stride) = std::pair(2 * k + 3, 2);
    const Buffer stored(dtype, columns * k == 0 ? 0 : (columns - 1) * row_stride + (k - 1) * column_stride + 1);
    for (Index column = 0; column < columns; ++column) {
      for (Index j = 0; j < k; ++j)
        stored.set_bits(column * row_stride + j * column_stride, weight.bits(column * k + j));
    }

    const Buffer out(dtype, part.size() * width);
    const WeightShape shape = {dtype, columns, k};
    const Matrix matrix = {stored.at(), row_stride, column_stride};
    const std::unique_ptr plain = plain::view(context, shape, matrix);
    std::optional<StoredWeight> packed;
    if (layout == Layout::kPacked) packed = StoredWeight::packed(context, shape, matrix);
    const LinearLayer layer = {
        .shape = shape,
        .projection = {packed ? packed->get() : plain.get(), extras ? bias.at() : nullptr},
        .fusion = {.activation = activation, .gated = gated, .out_scale = extras ? 0.75F : 1},
    };
    linear(context, layer, part.size(),
           {.x = {x.at(part.begin * k), k},
            .residual = {extras ? residual.at(part.begin * width) : nullptr, width},
            .out = {out.at(), width}});
    return out;
  }

  [[nodiscard]] Buffer run(const Context& context, Layout layout = Layout::kPacked) const {
    return run(context, layout, {0, rows});
  }

  // Elements that are further from the float64 result than float32 sums and one rounding can explain.
  [[nodiscard]] Index count_wrong(const Buffer& out) const {
    const std::vector<double> a = x.values();
    const std::vector<double> b = weight.values();
    const auto sum = [&](Index r, Index column) {
      double value = extras ? bias[column] : 0;
      double magnitude = std::abs(value);
      for (Index j = 0; j < k; ++j) {
        value += a[r * k + j] * b[column * k + j];
        magnitude += std::abs(a[r * k + j] * b[column * k + j]);
      }
      return std::pair(value, magnitude * (2 * std::sqrt(k) + 8) * 0x1p-24);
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
    CHECK(count_wrong(out) == 0, static_cast<int>(dtype), rows, columns, k);
    for (const Layout layout : kPlainLayouts) {
      CHECK(run(context, layout).same_as(out), static_cast<int>(dtype), rows, columns, k, static_cast<int>(layout));
    }
  }
};

TEST(every_microkernel_is_right_in_every_layout) {
  for (const Dtype dtype : kAllDtypes) {
    const GemmKernels& kernels = context.kernels(dtype).gemm;
    for (Index rows = 0; rows <= 2 * kernels.mr + 1; ++rows) {
      for (Index panels = 1; panels <= kernels.nr_panels(max(rows, 1)) + 1; ++panels) {
        Layer{dtype, rows, panels * kPanel, 16}.check(context);
        for (const Index edge : {-1, 1}) Layer{dtype, rows, panels * kPanel + edge, 11 + edge * 2}.check(context);
      }
    }
  }
}

TEST(every_small_k_and_n_is_right) {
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
    for (int activation = 0; activation < kLinearActivations; ++activation) {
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

TEST(no_tuning_record_changes_a_bit_of_a_linear_layer) {
  for (Index round = 0; round < (quick() ? 3 : 60); ++round) {
    const Layer layer = {kAllDtypes[round % kDtypes],
                         up_to(40),
                         2 * between(1, 150),
                         between(1, 400),
                         Activation::kSilu,
                         round % 2 == 0,
                         true};
    const Buffer expected = layer.run(context);
    const Tuning tuning = random_tuning();
    Context tuned = with_threads(context, between(1, 4));
    tuned.tuning = &tuning;
    for (const Layout layout : {Layout::kPacked, Layout::kRows, Layout::kColumns}) {
      CHECK(layer.run(tuned, layout).same_as(expected), round, static_cast<int>(layout));
    }
  }
}

TEST(a_separate_up_weight_gives_the_bits_of_a_merged_one) {
  for (const Dtype dtype : kAllDtypes) {
    for (const Index rows : {1, 7}) {
      const Layer layer = {dtype, rows, 2 * 83, 40, Activation::kSilu, true, true};
      const WeightShape half = {dtype, 83, 40};
      const std::unique_ptr gate = plain::view(context, half, {layer.weight.at(), 40, 1});
      const std::unique_ptr up = plain::view(context, half, {layer.weight.at(83 * 40), 40, 1});
      const Buffer out(dtype, rows * 83);
      const LinearLayer separate = {.shape = half,
                                    .projection = {gate.get(), layer.bias.at()},
                                    .up = {up.get(), layer.bias.at(83)},
                                    .fusion = {.activation = Activation::kSilu, .gated = true, .out_scale = 0.75F}};
      linear(context, separate, rows, {{layer.x.at(), 40}, {layer.residual.at(), 83}, {out.at(), 83}});
      CHECK(out.same_as(layer.run(context)), rows);
    }
  }
}

// Against an identity matrix, the layer gives the norm alone.
void check_norm(const Context& context, Dtype dtype, Index rows, Index k, bool centers) {
  const Buffer x = Buffer::random(dtype, rows * k);
  for (Index i = 0; centers && i < x.size(); ++i) x.set(i, x[i] + 3);
  const Buffer scale = Buffer::random(dtype, k);
  const Buffer bias = Buffer::random(dtype, k);
  const NormLayer norm = {scale.at(), 0.25F, centers, centers ? bias.at() : nullptr};
  const Buffer identity(dtype, k * k);
  for (Index i = 0; i < k * k; ++i) identity.set(i, i % (k + 1) == 0 ? 1 : 0);
  const Buffer fused(dtype, rows * k);
  const Buffer alone(dtype, rows * k);
  const std::unique_ptr weight = plain::view(context, {dtype, k, k}, {identity.at(), k, 1});
  linear(context, {.shape = weight->shape(), .projection = {weight.get()}, .fusion = {norm}}, rows,
         {.x = {x.at(), k}, .out = {fused.at(), k}});
  normalize(context, norm, dtype, rows, k, {x.at(), k}, {alone.at(), k});
  for (Index r = 0; r < rows; ++r) {
    double mean = 0;
    double variance = 0;
    for (Index j = 0; centers && j < k; ++j) mean += x[r * k + j] / static_cast<double>(k);
    for (Index j = 0; j < k; ++j) variance += std::pow(x[r * k + j] - mean, 2) / static_cast<double>(k);
    for (Index j = 0; j < k; ++j) {
      const double value = (x[r * k + j] - mean) / std::sqrt(variance + 0.25) * scale[j] + (centers ? bias[j] : 0);
      const double slack = (std::abs(value) + mean) * 0x1p-20;
      for (const Buffer* const out : {&fused, &alone}) {
        CHECK(std::abs((*out)[r * k + j] - value) <= slack + half_step(dtype, std::abs(value) + slack), k, r, j,
              centers);
      }
    }
  }
}

TEST(both_norms_are_right_for_every_k) {
  Context small = with_threads(context, 3);
  small.caches = plausible({16 << 10, 128 << 10});
  for (const Dtype dtype : kAllDtypes) {
    for (const auto& [rows, k] : {std::pair<Index, Index>{1, 1}, {2, 15}, {3, 65}, {quick() ? 17 : 100, 161}}) {
      for (const bool centers : {false, true}) check_norm(small, dtype, rows, k, centers);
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
    const Buffer weight(dtype, shape.n * shape.k);
    for (Index i = 0; i < weight.size(); ++i) weight.set_bits(i, static_cast<std::uint32_t>(i) * 2654435761U);
    const StoredWeight packed = StoredWeight::packed(context, shape, {weight.at(), shape.k, 1});

    std::vector<Index> rows(shape.n);
    std::iota(rows.begin(), rows.end(), 0);
    const Buffer out(dtype, weight.size());
    packed.get()->unpack_rows(context, rows, out.at());
    CHECK(out.same_as(weight));
    const std::span cut_short = packed.bytes().first(packed.bytes().size() - 1);
    CHECK(refusal([&] { open_weight(context, "linear", cut_short, dtype); }).find("its layout takes") !=
          std::string::npos);
  }
}

TEST(tasks_cover_the_output_once_with_bounded_scratch) {
  for (const Index threads : {1, 2, 7, 64}) {
    for (const Index rows : {1, 5, 97, 100000}) {
      const std::unique_ptr weight = plain::view(context, {Dtype::kBFloat16, 4100, 1 << 20}, {nullptr, 1 << 20, 1});
      const Tiling tiling = choose_tiling(with_threads(context, threads), {weight->shape(), {weight.get()}}, rows);
      const Blocking& blocking = tiling.blocking;
      Index covered = 0;
      for (Index task = 0; task < tiling.tasks(); ++task) {
        const Index height = tiling.rows_of(task).size();
        const Index width = tiling.columns_of(task).size();
        CHECK(height > 0 && height <= blocking.mc && width > 0 && width <= blocking.nc_panels * kPanel);
        covered += height * width;
      }
      CHECK(covered == rows * weight->shape().n && tiling.workers <= threads && tiling.workers > threads / 2);
      CHECK(blocking.mc * blocking.kc * 4 <= context.caches.l2);
    }
  }
}

}  // namespace
}  // namespace cpu_ops::test
