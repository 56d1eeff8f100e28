#include <algorithm>
#include <cmath>

#include "buffer.h"
#include "core/linear/linear.h"
#include "harness.h"
#include "weights.h"

namespace cpu_ops::test {
namespace {

using quantized::Inputs;
using quantized::Scheme;

constexpr std::pair<Index, Inputs> kKinds[] = {
    {quantized::kInt8, Inputs::kFloat},          {quantized::kInt4, Inputs::kFloat},
    {quantized::kFloat8, Inputs::kFloat},        {quantized::kInt8, Inputs::kInt8},
    {quantized::kInt4, Inputs::kInt8},           {quantized::kInt8, Inputs::kInt8Asymmetric},
    {quantized::kInt4, Inputs::kInt8Asymmetric},
};

// Inputs are whole numbers, and their scale is 1, so that the reference need not round them.
class Layer {
 public:
  Layer(Dtype dtype, Index rows, std::pair<Index, Inputs> kind, Index columns, Index k, Index group, bool zero_points)
      : dtype_(dtype),
        rows_(rows),
        scheme_{.n = columns,
                .k = k,
                .type_index = kind.first,
                .group_size = group,
                .inputs = kind.second,
                .scale_dtype = kAllDtypes[(rows + columns) % kDtypes],
                .has_zero_points = zero_points && kind.first != quantized::kFloat8,
                .input_zero_point = static_cast<std::int8_t>(kind.second == Inputs::kInt8Asymmetric ? -128 : 0),
                .input_scale = kind.second == Inputs::kFloat ? 0.0F : 1.0F},
        x_(dtype, rows * k),
        scales_(Buffer::random(scheme_.scale_dtype, columns * scheme_.groups(), 0x1p-10)),
        codes_(columns * k),
        zeros_(columns * scheme_.groups()) {
    for (Index i = 0; i < x_.size(); ++i) x_.set(i, std::floor(random_value() * 128) - scheme_.input_zero_point);
    for (std::int8_t& code : codes_) code = random_code();
    for (std::int8_t& zero : zeros_) zero = scheme_.has_zero_points ? random_code() : 0;
  }

  // Makes every product as large as it can be, and all of a column's products of one sign.
  void go_to_extremes() {
    const int limit = scheme_.type_index == quantized::kInt4 ? 8 : 128;
    for (Index i = 0; i < x_.size(); ++i) x_.set(i, scheme_.inputs == Inputs::kInt8 ? -128 : 255);
    for (Index i = 0; i < std::ssize(codes_); ++i) codes_[i] = i / scheme_.k % 2 == 0 ? limit - 1 : -limit;
    for (Index i = 0; i < std::ssize(zeros_); ++i) zeros_[i] = scheme_.has_zero_points ? -1 - codes_[i * scheme_.k] : 0;
    for (Index i = 0; i < scales_.size(); ++i) scales_.set(i, 1);
  }

  [[nodiscard]] Buffer run(const Context& context, Interval part) const {
    const StoredWeight weight = StoredWeight::quantized(
        context, dtype_, scheme_, {as_bytes(codes_).data(), scales_.at(), as_bytes(zeros_).data()});
    const Buffer out(dtype_, part.size() * scheme_.n);
    linear(context, {weight.get()->shape(), {weight.get()}}, part.size(),
           {.x = {x_.at(part.begin * scheme_.k), scheme_.k}, .out = {out.at(), scheme_.n}});
    return out;
  }

  // `roundoff` is the share of the terms' magnitudes by which a sum may be off.
  void check(const Context& context, double roundoff = 0x1p-19) const {
    const auto [columns, k] = std::pair(scheme_.n, scheme_.k);
    const Buffer out = run(context, {0, rows_});
    const std::vector<double> x = x_.values();
    std::vector<double> weight(k);
    for (Index n = 0; n < columns; ++n) {
      for (Index j = 0; j < k; ++j) {
        const Index group = n * scheme_.groups() + j / scheme_.group_size;
        weight[j] = (value_of(codes_[n * k + j]) - zeros_[group]) * scales_[group];
      }
      // K is padded with the two zero points. Their products cancel in float32, so they are terms too.
      const Index last = (n + 1) * scheme_.groups() - 1;
      const Index padding = round_up(k, quantized::kChunk) - k;
      const double padded = static_cast<double>(padding * scheme_.input_zero_point * zeros_[last]) * scales_[last];
      for (Index r = 0; r < rows_; ++r) {
        double sum = 0;
        double slack = std::abs(padded) * roundoff;
        for (Index j = 0; j < k; ++j) {
          sum += x[r * k + j] * weight[j];
          slack += std::abs(x[r * k + j] * weight[j]) * roundoff;
        }
        CHECK(std::abs(out[r * columns + n] - sum) <= slack + half_step(dtype_, std::abs(sum) + slack),
              static_cast<int>(dtype_), scheme_.type_index, static_cast<int>(scheme_.inputs), rows_, columns, k, r, n);
      }
    }
    if (rows_ > 1)
      CHECK(run(context, {rows_ - 1, rows_}).same_as(out, (rows_ - 1) * columns), scheme_.type_index, rows_);
  }

  [[nodiscard]] bool unpacks_to_its_codes(const Context& context) const {
    std::vector<std::byte> packed(quantized::size_bytes(context, "test", scheme_));
    quantized::pack_arrays(context, scheme_, {as_bytes(codes_).data(), scales_.at(), as_bytes(zeros_).data()},
                           packed.data());
    std::vector<std::byte> codes(codes_.size());
    std::vector<std::byte> zeros(zeros_.size());
    const Buffer scales(scheme_.scale_dtype, scales_.size());
    quantized::unpack_arrays(context, scheme_, packed.data(), {codes.data(), scales.at(), zeros.data()});
    return std::ranges::equal(codes, as_bytes(codes_)) && std::ranges::equal(zeros, as_bytes(zeros_)) &&
           scales.same_as(scales_);
  }

 private:
  static std::span<const std::byte> as_bytes(const std::vector<std::int8_t>& bytes) {
    return std::as_bytes(std::span(bytes));
  }

  [[nodiscard]] std::int8_t random_code() const {
    const auto code =
        static_cast<std::int8_t>(std::floor(random_value() * (scheme_.type_index == quantized::kInt4 ? 8 : 128)));
    return scheme_.type_index == quantized::kFloat8 && (code & 0x7f) == 0x7f ? 0 : code;
  }

  [[nodiscard]] double value_of(std::int8_t code) const {
    if (scheme_.type_index != quantized::kFloat8) return code;
    const int exponent = code >> 3 & 15;
    return (code < 0 ? -1 : 1) * std::ldexp((code & 7) + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10);
  }

  Dtype dtype_;
  Index rows_;
  Scheme scheme_;
  Buffer x_;
  Buffer scales_;
  std::vector<std::int8_t> codes_;
  std::vector<std::int8_t> zeros_;
};

TEST(every_quantized_microkernel_is_right) {
  for (const auto& kind : kKinds) {
    const Scheme scheme = {.type_index = kind.first, .inputs = kind.second};
    // The tallest microkernel has 8 rows. Each runs with zero points and without.
    for (Index rows = 1; rows <= 10; ++rows) {
      for (const Dtype dtype : kAllDtypes) {
        if (quick() && dtype == Dtype::kFloat16 && rows > 1) continue;
        const Index panels = weight_for_planning(context, dtype, scheme)->traits(context, rows).nr_panels(rows);
        const bool zero_points = (rows + static_cast<int>(dtype)) % 2 == 0;
        Layer(dtype, rows, kind, panels * kPanel + 1, 63 + rows % 3, 32, zero_points).check(context);
      }
    }
  }
}

TEST(unpacking_returns_every_code) {
  for (const auto& kind : kKinds) {
    for (const bool zero_points : {true, false}) {
      CHECK(Layer(Dtype::kFloat32, 1, kind, 35, 101, 64, zero_points).unpacks_to_its_codes(context), kind.first,
            static_cast<int>(kind.second));
    }
  }
}

TEST(groups_continue_across_slices_and_blocks) {
  Context small = with_threads(context, 3);
  small.caches = plausible({16 << 10, 128 << 10});
  for (const auto& kind : kKinds) {
    for (const Index group : {96, 2500}) {
      for (const bool zero_points : {true, false}) {
        if (quick() && zero_points != (group == 96)) continue;
        Layer(Dtype::kBFloat16, quick() ? 7 : 97, kind, 17, 2500, group, zero_points).check(small);
      }
      if (!quick()) Layer(Dtype::kFloat32, 2, kind, 530, 2500, group, false).check(small);
    }
  }
}

TEST(no_tuning_record_changes_a_bit_of_a_quantized_layer) {
  for (Index round = 0; round < (quick() ? 7 : 70); ++round) {
    const Index rows = up_to(30);
    const Layer layer(kAllDtypes[round % kDtypes], rows, kKinds[round % std::ssize(kKinds)], between(1, 100),
                      between(200, 900), 32 * between(1, 6), between(0, 1) == 1);
    const Tuning tuning = random_tuning();
    Context tuned = with_threads(context, between(1, 4));
    tuned.tuning = &tuning;
    CHECK(layer.run(tuned, {0, rows}).same_as(layer.run(context, {0, rows})), round);
  }
}

TEST(a_layer_of_long_groups_has_the_same_bits_in_one_slice_and_in_many) {
  Context small = context;
  small.caches = plausible({16 << 10, 128 << 10});
  Context large = context;
  large.caches = plausible({256 << 10, 4096 << 10});
  for (const Index code : {quantized::kInt8, quantized::kInt4}) {
    for (const Index rows : {1, 5, 19}) {
      const Layer layer(Dtype::kFloat32, rows, {code, Inputs::kInt8}, 17, 2400, rows == 5 ? 768 : 2400, false);
      CHECK(layer.run(small, {0, rows}).same_as(layer.run(large, {0, rows})), rows);
    }
  }
}

// The sum of the whole group would overflow int32.
TEST(no_sum_overflows_in_a_long_group) {
  constexpr Index kK = 3 << 16;
  for (const auto& kind : kKinds) {
    if (kind.second == Inputs::kFloat || (quick() && kind.first == quantized::kInt4)) continue;
    for (const bool zero_points : {true, false}) {
      Layer layer(Dtype::kFloat32, 2, kind, 2, kK, kK, zero_points);
      layer.go_to_extremes();
      layer.check(context, 0x1p-10);
    }
  }
}

}  // namespace
}  // namespace cpu_ops::test
