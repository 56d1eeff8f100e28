#include "core/mixture.h"

#include <algorithm>
#include <cmath>

#include "buffer.h"
#include "harness.h"

namespace cpu_ops::test {
namespace {

constexpr Index kExperts = 3;
constexpr Index kChoices = 2;

// One layer of all experts. With `code`, the weights are whole numbers that 4 bits hold, times a scale.
class Stack {
 public:
  Stack(const Context& context, const WeightShape& shape, std::optional<Code> code)
      : shape_(shape), rows_(round_up(shape.columns, kPanel)), values_(shape.dtype, kExperts * rows_ * shape.depth) {
    std::vector<std::byte> codes(values_.size());
    for (Index i = 0; i < values_.size(); ++i) {
      const auto whole = static_cast<std::int8_t>(random_value() * 8);
      codes[i] = static_cast<std::byte>(whole);
      values_.set(i, whole * kScale);
    }
    const WeightShape all = {shape.dtype, kExperts * rows_, shape.depth};
    const Scheme scheme = {all.columns, all.depth, all.depth, 0, 0, code.value_or(Code::kInt8)};
    bytes_ = code ? quantized_bytes(context, scheme) : packed_bytes(context, all);
    std::fill_n(packed_.emplace(bytes_).data(), bytes_, std::byte{0});
    const std::vector scales(all.columns, kScale);
    code ? pack_quantized(context, scheme, {codes.data(), std::as_bytes(std::span(scales)).data()}, packed_->data())
         : pack_weight(context, all, {values_.at(), all.depth, 1}, packed_->data());
  }

  [[nodiscard]] Experts open(const Context& context) const {
    return {shape_, open_any_packed(context, "", {packed_->data(), packed_->data() + bytes_}, shape_.dtype).second};
  }

  [[nodiscard]] double dot(Index expert, Index column, std::span<const double> x) const {
    double sum = 0;
    for (Index k = 0; k < shape_.depth; ++k) sum += x[k] * values_[(expert * rows_ + column) * shape_.depth + k];
    return sum;
  }

 private:
  static constexpr float kScale = 0x1p-4F;
  WeightShape shape_;
  Index rows_;
  Buffer values_;
  Index bytes_ = 0;
  std::optional<Guarded> packed_;
};

void check(const Context& context, Dtype dtype, std::optional<Code> code, Index tokens, Index width, Index inner) {
  const Stack gate_up(context, {dtype, 2 * inner, width}, code);
  const Stack down(context, {dtype, width, inner}, code);
  const Buffer x = Buffer::random(dtype, tokens * width);
  const Buffer weights = Buffer::random(Dtype::kFloat32, tokens * kChoices);
  const Buffer out(dtype, tokens * width);
  std::vector<std::int32_t> ids(tokens * kChoices);
  for (std::int32_t& id : ids) id = static_cast<std::int32_t>((random_value() + 1) * 2) - 1;
  const Mixture call = {kExperts,
                        tokens,
                        kChoices,
                        {x.at(), width},
                        ids.data(),
                        weights.floats(),
                        gate_up.open(context),
                        down.open(context),
                        Activation::kRelu,
                        out.at()};
  mixture(context, call, Guarded(mixture_scratch_bytes(context, call)).data());

  const std::vector<double> inputs = x.values();
  for (Index t = 0; t < tokens; ++t) {
    std::vector<double> expected(width);
    double size = 0;  // Bounds every partial sum, since no weight is above 1 / 2.
    for (Index c = t * kChoices; c < (t + 1) * kChoices; ++c) {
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

TEST(experts_are_right_in_every_format_and_across_waves) {
  for (const Dtype dtype : kAllDtypes) {
    for (const std::optional<Code> code : {std::optional<Code>(), {Code::kInt8}, {Code::kInt4}}) {
      check(context, dtype, code, 1, 32, 16);
      check(with_threads(context, 3), dtype, code, 13, 37, 21);
    }
  }
  check(context, Dtype::kFloat32, {}, 400, 5, 3);
}

}  // namespace
}  // namespace cpu_ops::test
