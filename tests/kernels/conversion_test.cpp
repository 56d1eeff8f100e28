// Every 16-bit value, in and out of the kernels' float32.
#include <bit>
#include <cmath>

#include "buffer.h"
#include "harness.h"

namespace cpu_ops::test {
namespace {

constexpr Dtype kNarrow[] = {Dtype::kBFloat16, Dtype::kFloat16};
constexpr Index kValues = 1 << 16;

// The store of a linear layer, with nothing to do but round.
Buffer round_to(const Context& context, Dtype dtype, const Buffer& sums, const std::byte* residual = nullptr) {
  const Buffer out(dtype, sums.size());
  context.kernels(dtype).linear.finish({
      .sums = {reinterpret_cast<const float*>(sums.at())},
      .residual = {residual},
      .out = {out.at()},
      .rows = 1,
      .columns = sums.size(),
  });
  return out;
}

TEST(every_value_survives_a_load_and_a_store) {
  for (const Dtype dtype : kNarrow) {
    const Buffer all(dtype, kValues);
    const Buffer zeros(Dtype::kFloat32, kValues);
    for (Index i = 0; i < kValues; ++i) {
      all.set_bits(i, i * 40503 % kValues);  // Neighbours differ everywhere, so that swapped lanes show.
      zeros.set(i, -0.0);
    }
    const Buffer out = round_to(context, dtype, zeros, all.at());
    for (Index i = 0; i < kValues; ++i)
      CHECK(std::isnan(all[i]) ? std::isnan(out[i]) : out.bits(i) == all.bits(i), all.bits(i));
  }
}

TEST(stores_round_to_nearest_even_at_every_tie) {
  for (const Dtype dtype : kNarrow) {
    for (const int nudge : {-1, 0, 1}) {
      const Buffer sums(Dtype::kFloat32, kValues);
      for (Index i = 0; i < kValues; ++i) {
        const double value = decode(dtype, i);
        const double tie = std::isfinite(value) ? value + std::copysign(half_step(dtype, value), value) : value;
        sums.set_bits(i, encode(Dtype::kFloat32, tie) + nudge);
      }
      const Buffer out = round_to(context, dtype, sums);
      for (Index i = 0; i < kValues; ++i) {
        CHECK(std::isnan(sums[i]) ? std::isnan(out[i]) : out.bits(i) == encode(dtype, sums[i]), sums.bits(i),
              out.bits(i));
      }
    }
  }
}

}  // namespace
}  // namespace cpu_ops::test
