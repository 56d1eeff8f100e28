#include <algorithm>
#include <cmath>
#include <numeric>

#include "buffer.h"
#include "core/linear.h"
#include "harness.h"

namespace cpu_ops::test {
namespace {

constexpr Dtype kDtype = Dtype::kBFloat16;

// Weights with 16 high bytes between them, and one in `rarity` with other bits, from any of the rest.
Buffer some_weights(Index count, Index rarity, std::uint32_t most_bits) {
  const Buffer weights(kDtype, count);
  for (Index i = 0; i < count; ++i) {
    const auto bits = static_cast<std::uint32_t>((random_value() + 1) * 0x8000);
    const bool is_rare = i % rarity == 0 || i == count - 1;
    const std::uint32_t common =
        (bits & 0x8000) | std::max(0x3900U, (bits & 0x07ff) | 0x3800);  // Padding needs an entry.
    weights.set_bits(i, is_rare ? bits & most_bits : common);
  }
  return weights;
}

class Forms {
 public:
  Forms(const Context& context, const WeightShape& shape, const Buffer& weights)
      : bytes_(packed_bytes(context, shape)), packed_(bytes_) {
    pack_weight(context, shape, {weights.at(), shape.depth, 1}, packed_.data());
    const PackedWeight panels = open_packed(context, "", {packed_.data(), packed_.data() + bytes_});
    packed.panels = panels.panels;
    const Compressor compressor(context, panels);
    if (const std::optional bytes = compressor.bytes()) {
      std::fill_n(compressed_.emplace(*bytes).data(), *bytes, std::byte{0});
      compressor.write(compressed_->data());
      compressed.compressed = open_compressed(context, "", {compressed_->data(), compressed_->data() + *bytes});
    }
  }

  Weight packed;
  Weight compressed;

 private:
  Index bytes_;
  Guarded packed_;
  std::optional<Guarded> compressed_;
};

TEST(compressed_weights_give_the_bits_of_packed_ones) {
  for (const WeightShape& shape :
       {WeightShape{kDtype, 64, 600}, {kDtype, 122, 607}, {kDtype, 64, quick() ? 400 : 9000}}) {
    const Index columns = shape.columns;
    const Index depth = shape.depth;
    const Forms forms(context, shape, some_weights(columns * depth, 701, 0xbfff));
    CHECK(forms.compressed.compressed.has_value(), columns, depth);
    for (const Index rows : {1, 2, 5, quick() ? 7 : 101}) {
      const Buffer x = Buffer::random(kDtype, rows * depth);
      const auto run = [&](const Weight& weight, const std::optional<Weight>& up) {
        const Buffer out(kDtype, rows * columns);
        linear(with_threads(context, rows % 3 + 1), {.shape = shape,
                                                     .rows = rows,
                                                     .x = {x.at(), depth},
                                                     .weight = weight,
                                                     .gated = up.has_value(),
                                                     .up = up,
                                                     .out = {out.at(), columns}});
        return out;
      };
      CHECK(run(forms.compressed, {}).same_as(run(forms.packed, {})), rows, columns, depth);
      if (rows > 2) continue;
      CHECK(run(forms.packed, forms.compressed).same_as(run(forms.compressed, forms.packed)), columns, depth);
    }
  }
}

TEST(the_up_half_of_a_compressed_weight_may_start_inside_a_band) {
  const WeightShape shape = {kDtype, 186, 400};
  const Forms forms(context, shape, some_weights(shape.columns * shape.depth, 701, 0xbfff));
  CHECK(forms.compressed.compressed.has_value());
  for (const Index rows : {1, 7}) {
    const Buffer x = Buffer::random(kDtype, rows * shape.depth);
    const auto run = [&](const Weight& weight) {
      const Buffer out(kDtype, rows * shape.columns / 2);
      linear(with_threads(context, 2), {.shape = shape,
                                        .rows = rows,
                                        .x = {x.at(), shape.depth},
                                        .weight = weight,
                                        .gated = true,
                                        .out = {out.at(), shape.columns / 2}});
      return out;
    };
    CHECK(run(forms.compressed).same_as(run(forms.packed)), rows);
  }
}

TEST(compression_keeps_every_bit_or_is_declined) {
  const WeightShape shape = {kDtype, 128, 500};
  const Buffer weights = some_weights(shape.columns * shape.depth, 211, 0xffff);
  weights.set_bits(1, 0x7fc1);
  weights.set_bits(2, 0xff80);
  std::vector<Index> rows(shape.columns);
  std::iota(rows.begin(), rows.end(), 0);
  const Buffer out(kDtype, weights.size());
  unpack_rows(context, Forms(context, shape, weights).compressed.compressed.value(), rows, out.at());
  CHECK(out.same_as(weights));
  CHECK(!Forms(context, shape, some_weights(weights.size(), 50, 0xffff)).compressed.compressed);
}

}  // namespace
}  // namespace cpu_ops::test
