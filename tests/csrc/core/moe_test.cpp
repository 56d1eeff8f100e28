#include "core/moe/moe.h"

#include <algorithm>
#include <cmath>

#include "buffer.h"
#include "harness.h"
#include "weights.h"

namespace cpu_ops::test {
namespace {

constexpr Index kExperts = 3;
constexpr Index kTopK = 2;

// One layer of all experts, quantised if `type` is given. The weights are integers that fit in 4 bits, times a scale.
class Stack {
 public:
  Stack(const Context& context, const WeightShape& shape, std::optional<Index> type)
      : k_(shape.k), rows_(shape.panels() * kPanel), values_(shape.dtype, kExperts * rows_ * k_) {
    std::vector<std::byte> codes(values_.size());
    for (Index i = 0; i < values_.size(); ++i) {
      const auto whole = static_cast<std::int8_t>(random_value() * 8);
      codes[i] = static_cast<std::byte>(whole);
      values_.set(i, whole * kScale);
    }
    const Index n = kExperts * rows_;
    const std::vector scales(n, kScale);
    stored_ =
        type ? StoredWeight::quantized(context, shape.dtype, {.n = n, .k = k_, .type_index = *type, .group_size = k_},
                                       {codes.data(), std::as_bytes(std::span(scales)).data()})
             : StoredWeight::packed(context, {shape.dtype, n, k_}, {values_.at(), k_, 1});
  }

  [[nodiscard]] Projection projection() const { return {stored_->get()}; }

  [[nodiscard]] double dot(Index expert, Index column, std::span<const double> x) const {
    double sum = 0;
    for (Index j = 0; j < k_; ++j) sum += x[j] * values_[(expert * rows_ + column) * k_ + j];
    return sum;
  }

 private:
  static constexpr float kScale = 0x1p-4F;
  Index k_;
  Index rows_;
  Buffer values_;
  std::optional<StoredWeight> stored_;
};

void check(const Context& context, Dtype dtype, std::optional<Index> type, Index tokens, Index width, Index inner) {
  const Stack gate_up(context, {dtype, 2 * inner, width}, type);
  const Stack down(context, {dtype, width, inner}, type);
  const Buffer x = Buffer::random(dtype, tokens * width);
  const Buffer weights = Buffer::random(Dtype::kFloat32, tokens * kTopK);
  std::vector<std::int32_t> ids(tokens * kTopK);
  for (std::int32_t& id : ids) id = static_cast<std::int32_t>(between(-1, kExperts - 1));
  const MoeLayer layer = {
      dtype, kExperts, kTopK, width, inner, gate_up.projection(), down.projection(), Activation::kRelu};
  const auto run = [&](const Context& on) {
    const Buffer result(dtype, tokens * width);
    moe(on, layer, tokens, {{x.at(), width}, ids.data(), weights.floats(), result.at()});
    return result;
  };
  const Buffer out = run(context);

  const Tuning tuning = random_tuning();
  Context tuned = context;
  tuned.tuning = &tuning;
  CHECK(run(tuned).same_as(out), tokens, width, inner);

  const std::vector<double> inputs = x.values();
  for (Index t = 0; t < tokens; ++t) {
    std::vector<double> expected(width);
    double size = 0;  // Bounds every partial sum, since no weight is above 1 / 2.
    for (Index c = t * kTopK; c < (t + 1) * kTopK; ++c) {
      if (ids[c] < 0) continue;
      std::vector<double> hidden(inner);
      const std::span row = std::span(inputs).subspan(t * width);
      for (Index i = 0; i < inner; ++i) {
        hidden[i] = std::max(0.0, gate_up.dot(ids[c], i, row)) * gate_up.dot(ids[c], inner + i, row);
        size += std::abs(hidden[i] * weights[c]) / 2;
      }
      for (Index n = 0; n < width; ++n) expected[n] += weights[c] * down.dot(ids[c], n, hidden);
    }
    for (Index n = 0; n < width; ++n) {
      CHECK(std::abs(out[t * width + n] - expected[n]) <= 4 * half_step(dtype, size) + 1e-5, t, n, width, inner);
    }
  }
}

TEST(experts_are_right_in_every_format_and_across_batches) {
  for (const Dtype dtype : kAllDtypes) {
    for (const std::optional<Index> type : {std::optional<Index>(), {quantized::kInt8}, {quantized::kInt4}}) {
      check(context, dtype, type, 1, 32, 16);
      check(with_threads(context, 3), dtype, type, 13, 37, 21);
    }
  }
  check(context, Dtype::kFloat32, {}, 400, 5, 3);
}

}  // namespace
}  // namespace cpu_ops::test
