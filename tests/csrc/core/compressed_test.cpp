#include <numeric>

#include "buffer.h"
#include "core/linear/linear.h"
#include "harness.h"
#include "weights.h"

namespace cpu_ops::test {
namespace {

constexpr Dtype kDtype = Dtype::kBFloat16;

// The same values in both formats.
struct Twins {
  Twins(const Context& context, const WeightShape& shape, const Buffer& values)
      : packed(StoredWeight::packed(context, shape, {values.at(), shape.k, 1})),
        compressed(StoredWeight::compressed(context, shape, {values.at(), shape.k, 1})) {}

  StoredWeight packed;
  std::optional<StoredWeight> compressed;
};

Buffer run(const Context& context, const Buffer& x, const Weight* weight, bool gated, const Weight* up = nullptr) {
  const LinearLayer layer = {.shape = weight->shape(), .projection = {weight}, .up = {up}, .fusion = {.gated = gated}};
  const Index rows = x.size() / layer.shape.k;
  const Buffer out(kDtype, rows * layer.out_columns());
  linear(context, layer, rows, {.x = {x.at(), layer.shape.k}, .out = {out.at(), layer.out_columns()}});
  return out;
}

TEST(compressed_weights_give_the_bits_of_packed_ones) {
  for (const WeightShape& shape :
       {WeightShape{kDtype, 64, 600}, {kDtype, 122, 607}, {kDtype, 64, quick() ? 400 : 9000}}) {
    const Twins twins(context, shape, compressible_values(shape.n * shape.k));
    CHECK(twins.compressed.has_value(), shape.n, shape.k);
    const Weight* const packed = twins.packed.get();
    const Weight* const compressed = twins.compressed->get();
    for (const Index rows : {1, 2, 5, quick() ? 7 : 101}) {
      const Buffer x = Buffer::random(kDtype, rows * shape.k);
      const Context threads = with_threads(context, rows % 3 + 1);
      const Buffer expected = run(threads, x, packed, false);
      CHECK(run(threads, x, compressed, false).same_as(expected), rows, shape.n, shape.k);

      const Tuning tuning = random_tuning();
      Context tuned = threads;
      tuned.tuning = &tuning;
      CHECK(run(tuned, x, compressed, false).same_as(expected), rows, shape.n, shape.k);
      if (rows > 2) continue;
      CHECK(run(threads, x, packed, true, compressed).same_as(run(threads, x, compressed, true, packed)), shape.n,
            shape.k);
    }
  }
}

TEST(the_up_half_of_a_compressed_weight_may_start_inside_a_band) {
  const WeightShape shape = {kDtype, 186, 400};
  const Twins twins(context, shape, compressible_values(shape.n * shape.k));
  CHECK(twins.compressed.has_value());
  const Context threads = with_threads(context, 2);
  for (const Index rows : {1, 7}) {
    const Buffer x = Buffer::random(kDtype, rows * shape.k);
    CHECK(run(threads, x, twins.compressed->get(), true).same_as(run(threads, x, twins.packed.get(), true)), rows);
  }
}

TEST(compression_keeps_every_bit_or_is_declined) {
  const WeightShape shape = {kDtype, 128, 500};
  const Buffer weights = compressible_values(shape.n * shape.k, 211, 0xffff);
  weights.set_bits(1, 0x7fc1);
  weights.set_bits(2, 0xff80);
  std::vector<Index> rows(shape.n);
  std::iota(rows.begin(), rows.end(), 0);
  const Buffer out(kDtype, weights.size());
  Twins(context, shape, weights).compressed.value().get()->unpack_rows(context, rows, out.at());
  CHECK(out.same_as(weights));
  CHECK(!Twins(context, shape, compressible_values(weights.size(), 50, 0xffff)).compressed);
}

}  // namespace
}  // namespace cpu_ops::test
