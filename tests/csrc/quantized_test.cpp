#include <cmath>
#include <cstring>

#include "buffer.h"
#include "core/linear.h"
#include "harness.h"

namespace cpu_ops::test {
namespace {

constexpr std::pair<Code, Inputs> kKinds[] = {
    {Code::kInt8, Inputs::kFloat},          {Code::kInt4, Inputs::kFloat}, {Code::kFloat8, Inputs::kFloat},
    {Code::kInt8, Inputs::kInt8},           {Code::kInt4, Inputs::kInt8},  {Code::kInt8, Inputs::kInt8Asymmetric},
    {Code::kInt4, Inputs::kInt8Asymmetric},
};

// Inputs are whole numbers, and their scale is 1, so that the reference need not round them.
class Layer {
 public:
  Layer(Dtype dtype, Index rows, std::pair<Code, Inputs> kind, Index columns, Index depth, Index group,
        bool zero_points)
      : dtype_(dtype),
        rows_(rows),
        scheme_{columns,
                depth,
                group,
                kind.second == Inputs::kFloat ? 0.0F : 1.0F,
                static_cast<std::int8_t>(kind.second == Inputs::kInt8Asymmetric ? -128 : 0),
                kind.first,
                kind.second,
                kAllDtypes[(rows + columns) % kDtypes],
                zero_points && kind.first != Code::kFloat8},
        x_(dtype, rows * depth),
        scales_(Buffer::random(scheme_.scale_dtype, columns * scheme_.groups(), 0x1p-10)),
        codes_(columns * depth),
        zeros_(columns * scheme_.groups()) {
    for (Index i = 0; i < x_.size(); ++i) x_.set(i, std::floor(random_value() * 128) - scheme_.input_zero_point);
    for (std::int8_t& code : codes_) code = random_code();
    for (std::int8_t& zero : zeros_) zero = scheme_.has_zero_points ? random_code() : 0;
  }

  // Every product as large as it can be, and of one sign.
  void go_to_extremes() {
    const int limit = scheme_.code == Code::kInt4 ? 8 : 128;
    for (Index i = 0; i < x_.size(); ++i) x_.set(i, scheme_.inputs == Inputs::kInt8 ? -128 : 255);
    for (Index i = 0; i < std::ssize(codes_); ++i) codes_[i] = i / scheme_.depth % 2 == 0 ? limit - 1 : -limit;
    for (Index i = 0; i < std::ssize(zeros_); ++i) zeros_[i] = -1 - codes_[i * scheme_.depth];
    for (Index i = 0; i < scales_.size(); ++i) scales_.set(i, 1);
  }

  [[nodiscard]] Buffer run(const Context& context, Interval part) const {
    const std::size_t bytes = quantized_bytes(context, scheme_);
    const Guarded packed(static_cast<Index>(bytes));
    std::memset(packed.data(), 0, bytes);
    pack_quantized(context, scheme_, {as_bytes(codes_).data(), scales_.at(), as_bytes(zeros_).data()}, packed.data());
    const Buffer out(dtype_, part.size() * scheme_.columns);
    linear(context, {.shape = {dtype_, scheme_.columns, scheme_.depth},
                     .rows = part.size(),
                     .x = {x_.at(part.begin * scheme_.depth), scheme_.depth},
                     .weight = {.quantized = open_quantized(context, "linear", {packed.data(), bytes})},
                     .out = {out.at(), scheme_.columns}});
    return out;
  }

  // `roundoff` is the share of the terms' magnitudes by which a sum may be off.
  void check(const Context& context, double roundoff = 0x1p-19) const {
    const auto [columns, depth] = std::pair(scheme_.columns, scheme_.depth);
    const Buffer out = run(context, {0, rows_});
    const std::vector<double> x = x_.values();
    std::vector<double> weight(depth);
    for (Index n = 0; n < columns; ++n) {
      for (Index k = 0; k < depth; ++k) {
        const Index group = n * scheme_.groups() + k / scheme_.group;
        weight[k] = (value_of(codes_[n * depth + k]) - zeros_[group]) * scales_[group];
      }
      for (Index r = 0; r < rows_; ++r) {
        double sum = 0;
        double slack = 0;
        for (Index k = 0; k < depth; ++k) {
          sum += x[r * depth + k] * weight[k];
          slack += std::abs(x[r * depth + k] * weight[k]) * roundoff;
        }
        CHECK(std::abs(out[r * columns + n] - sum) <= slack + half_step(dtype_, std::abs(sum) + slack),
              static_cast<int>(dtype_), static_cast<int>(scheme_.code), static_cast<int>(scheme_.inputs), rows_,
              columns, depth, r, n);
      }
    }
    if (rows_ > 1)
      CHECK(run(context, {rows_ - 1, rows_}).same_as(out, (rows_ - 1) * columns), static_cast<int>(scheme_.code),
            rows_);
  }

 private:
  static std::span<const std::byte> as_bytes(const std::vector<std::int8_t>& bytes) {
    return std::as_bytes(std::span(bytes));
  }

  [[nodiscard]] std::int8_t random_code() const {
    const auto code = static_cast<std::int8_t>(std::floor(random_value() * (scheme_.code == Code::kInt4 ? 8 : 128)));
    return scheme_.code == Code::kFloat8 && (code & 0x7f) == 0x7f ? 0 : code;
  }

  [[nodiscard]] double value_of(std::int8_t code) const {
    if (scheme_.code != Code::kFloat8) return code;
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

TEST(every_quantized_tile_is_right) {
  for (const auto& kind : kKinds) {
    for (Index rows = 1; rows <= 10; ++rows) {
      for (const Dtype dtype : kAllDtypes) {
        if (quick() && dtype == Dtype::kFloat16 && rows > 1) continue;
        const Index panels = kernels_for(context, {.code = kind.first, .inputs = kind.second}, dtype).tile_panels(rows);
        Layer(dtype, rows, kind, panels * kPanel + 1, 63 + rows % 3, 32, rows % 2 == 0).check(context);
      }
    }
  }
}

TEST(groups_go_on_across_slices_and_blocks) {
  Context small = with_threads(context, 3);
  small.caches = plausible({16 << 10, 128 << 10});
  for (const auto& kind : kKinds) {
    for (const Index group : {96, 2500}) {
      Layer(Dtype::kBFloat16, quick() ? 7 : 97, kind, 17, 2500, group, true).check(small);
      if (!quick()) Layer(Dtype::kFloat32, 2, kind, 530, 2500, group, false).check(small);
    }
  }
}

TEST(integer_sums_are_exact_in_the_longest_group) {
  for (const auto& kind : kKinds) {
    if (kind.second == Inputs::kFloat) continue;
    const Index depth = kind.second == Inputs::kInt8 ? 1 << 16 : 1 << 15;
    Layer layer(Dtype::kFloat32, 2, kind, 2, depth, depth, true);
    layer.go_to_extremes();
    layer.check(context, 0);
    const Scheme longer = {
        .columns = 1, .depth = depth + 1, .group = depth + 1, .code = kind.first, .inputs = kind.second};
    CHECK(refusal([&] { quantized_bytes(context, longer); }).find("int32 sums") != std::string::npos);
  }
}

}  // namespace
}  // namespace cpu_ops::test
