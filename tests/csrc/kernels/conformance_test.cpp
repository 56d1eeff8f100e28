// Checks that each ISA's vector type does what kernels/simd/vector.h says, one operation at a time.
#include <cmath>
#include <cstring>
#include <string_view>

#include "../buffer.h"
#include "../harness.h"
#include "probe.h"

namespace cpu_ops::test {

namespace probe {
#define PROBE(name) extern const VectorProbe name;
#include "probes.inc"
#undef PROBE
}  // namespace probe

namespace {

constexpr Dtype kFloat32 = Dtype::kFloat32;
constexpr Dtype kNarrow[] = {Dtype::kBFloat16, Dtype::kFloat16};
constexpr Index kValues = 1 << 16;

const VectorProbe& probe_of(const Context& context) {
#define PROBE(isa_name) \
  if (std::string_view(#isa_name) == context.isa->name) return probe::isa_name;
#include "probes.inc"
#undef PROBE
  fail("no probe");
}

const Conversions& conversions(const Context& context, Dtype dtype) {
  return probe_of(context).conversions[static_cast<int>(dtype)];
}

// Whether buffer[i] has the bits of `value` rounded to `dtype`, including the sign of a zero. Any NaN matches a NaN.
bool holds(const Buffer& buffer, Index i, Dtype dtype, double value) {
  return std::isnan(value) ? std::isnan(buffer[i]) : buffer.bits(i) == encode(dtype, value);
}

TEST(every_16_bit_value_loads_exactly_and_stores_back) {
  for (const Dtype dtype : kNarrow) {
    const Buffer all(dtype, kValues);
    // The odd multiplier scatters the values, so that neighbours differ widely, and swapped lanes are noticed.
    for (Index i = 0; i < kValues; ++i) all.set_bits(i, i * 40503 % kValues);
    const Buffer wide(kFloat32, kValues);
    const Buffer back(dtype, kValues);
    conversions(context, dtype).load(all.at(), kValues, wide.floats());
    conversions(context, dtype).store(wide.floats(), kValues, back.at());
    for (Index i = 0; i < kValues; ++i) {
      const double value = all[i];
      CHECK(holds(wide, i, kFloat32, value) && (std::isnan(value) ? std::isnan(back[i]) : back.bits(i) == all.bits(i)),
            all.bits(i));
    }
  }
}

TEST(stores_round_to_nearest_even_at_and_beside_every_tie) {
  for (const Dtype dtype : kNarrow) {
    const Index step = quick() ? 31 : 1;
    const Index count = ceil_div(kValues, step) * 3;
    const Buffer wide(kFloat32, count + 4);
    for (Index i = 0; i < count; ++i) {
      const double value = decode(dtype, i / 3 * step);
      const double tie = std::isfinite(value) ? value + std::copysign(half_step(dtype, value), value) : value;
      wide.set_bits(i, encode(kFloat32, tie) + i % 3 - 1);
    }
    Index i = count;
    for (const std::uint32_t bits : {0x7f800001U, 0xffffffffU, 0x7f7fffffU, 0x477ff000U}) wide.set_bits(i++, bits);
    const Buffer out(dtype, wide.size());
    conversions(context, dtype).store(wide.floats(), wide.size(), out.at());
    for (i = 0; i < wide.size(); ++i) CHECK(holds(out, i, dtype, wide[i]), wide.bits(i), out.bits(i));
  }
}

TEST(tails_touch_nothing_past_their_end) {
  for (const Dtype dtype : kAllDtypes) {
    for (Index count = 0; count <= 2 * probe_of(context).lanes; ++count) {
      const Buffer in = Buffer::random(dtype, count);
      const Buffer wide(kFloat32, count);
      const Buffer out(dtype, count + 1);
      conversions(context, dtype).load(in.at(), count, wide.floats());
      conversions(context, dtype).store(wide.floats(), count, out.at());
      CHECK(wide.values() == in.values() && in.same_as(out) && std::isnan(out[count]), count);
    }
  }
}

TEST(fma_rounds_as_the_isa_says_and_max_and_broadcast_are_exact) {
  const VectorProbe& probe = probe_of(context);
  const Buffer out(kFloat32, probe.lanes);
  for (int round = 0; round < 20; ++round) {
    const Buffer a = Buffer::random(kFloat32, probe.lanes);
    const Buffer b = Buffer::random(kFloat32, probe.lanes);
    const Buffer c(kFloat32, probe.lanes);
    // With this c, a fused multiply-add returns the rounding error of the product, and an unfused one returns zero.
    for (Index i = 0; i < probe.lanes; ++i) c.set(i, -a[i] * b[i]);
    probe.fma(a.floats(), b.floats(), c.floats(), out.floats());
    for (Index i = 0; i < probe.lanes; ++i) CHECK(out[i] == (probe.fused ? a[i] * b[i] + c[i] : 0), i);
    probe.max(a.floats(), b.floats(), out.floats());
    for (Index i = 0; i < probe.lanes; ++i) CHECK(out[i] == (a[i] > b[i] ? a[i] : b[i]), i);
  }
  for (const float x : {-0.0F, 1.5F, -INFINITY}) {
    probe.broadcast(x, out.floats());
    for (Index i = 0; i < probe.lanes; ++i) CHECK(holds(out, i, kFloat32, x), x);
  }
}

TEST(reductions_take_in_every_lane_once) {
  const VectorProbe& probe = probe_of(context);
  const Buffer x(kFloat32, probe.lanes);
  for (Index first = 0; first < probe.lanes; ++first) {
    for (Index i = 0; i < probe.lanes; ++i) x.set((first + i) % probe.lanes, -(1 << i));
    CHECK(probe.reduce_max(x.floats()) == -1 &&
              probe.reduce_sum(x.floats()) == static_cast<float>(1 - (1 << probe.lanes)),
          first);
  }
}

TEST(exp_and_tanh_are_accurate_and_exact_at_their_ends) {
  const VectorProbe& probe = probe_of(context);
  const Buffer x(kFloat32, probe.lanes);
  const Buffer out(kFloat32, probe.lanes);
  for (Index round = 0; round < 4096 / probe.lanes; ++round) {
    for (Index i = 0; i < probe.lanes; ++i) x.set(i, -std::abs(random_value()) * (i % 2 == 0 ? 87 : 1));
    probe.exp(x.floats(), out.floats());
    // The bound grows with |x|, because x multiplies the rounding error of the constant log2(e).
    for (Index i = 0; i < probe.lanes; ++i)
      CHECK(std::abs(out[i] / std::exp(x[i]) - 1) <= (5 - x[i] * (probe.fused ? 0.25 : 1.5)) * 0x1p-24, x[i]);
    probe.tanh(x.floats(), out.floats());
    for (Index i = 0; i < probe.lanes; ++i) CHECK(std::abs(out[i] / std::tanh(x[i]) - 1) <= 12 * 0x1p-24, x[i]);
  }
  const double ends[] = {0, -87.5, -INFINITY, NAN};
  for (Index i = 0; i < probe.lanes; ++i) x.set(i, ends[i % 4]);
  probe.exp(x.floats(), out.floats());
  CHECK(out[0] == 1 && out[1] == 0 && out[2] == 0 && std::isnan(out[3]));
}

TEST(transposes_put_every_item_in_its_place) {
  const VectorProbe& probe = probe_of(context);
  constexpr Index kRowBytes = 16;
  constexpr Index kStride = 26;
  const Buffer rows = Buffer::random(Dtype::kFloat16, ((kPanel - 1) * kStride + kRowBytes) / 2);
  for (Index size = 0; size < 3; ++size) {
    const Index item_bytes = 2 << size;
    const Guarded panel(kPanel * kRowBytes);
    probe.transpose[size](rows.at(), kStride, panel.data());
    for (Index i = 0; i < kPanel * kRowBytes / item_bytes; ++i) {
      CHECK(std::memcmp(panel.data() + i * item_bytes, rows.at() + i % kPanel * kStride + i / kPanel * item_bytes,
                        item_bytes) == 0,
            item_bytes, i);
    }
  }
  for (const Dtype dtype : kAllDtypes) {
    const Index side = kRowBytes / element_bytes(dtype);
    const Buffer in = Buffer::random(dtype, (probe.lanes - 1) * 11 + side);
    const Buffer out(kFloat32, side * probe.lanes);
    conversions(context, dtype).columns(in.at(), 11, out.floats());
    for (Index i = 0; i < out.size(); ++i) CHECK(out[i] == in[i % probe.lanes * 11 + i / probe.lanes], i);
  }
}

TEST(every_byte_moves_and_loads_exactly) {
  const VectorProbe& probe = probe_of(context);
  const Guarded in(probe.lanes);
  const Guarded back(probe.lanes);
  for (Index first = 0; first < 256; ++first) {
    const auto code = [&](Index lane) { return static_cast<std::int8_t>(first + 37 * lane); };
    for (Index i = 0; i < probe.lanes; ++i) in.data()[i] = static_cast<std::byte>(code(i));
    std::int32_t wide[kPanel];
    std::int32_t top[kPanel];
    float floats[2][kPanel];
    probe.load_signed_bytes(in.data(), wide);
    probe.store_low_bytes(wide, back.data());
    for (const int format : {0, 1}) probe.load_float8[format](in.data(), floats[format]);
    for (Index i = 0; i < probe.lanes; ++i) {
      CHECK(wide[i] == code(i) && back.data()[i] == in.data()[i], first, i);
      const int exponent = code(i) >> 3 & 15;
      const double e4m3 = std::ldexp((code(i) & 7) + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10);
      const bool is_nan = (code(i) & 0x7f) == 0x7f;
      CHECK(is_nan ? std::isnan(floats[0][i]) : floats[0][i] == (code(i) < 0 ? -e4m3 : e4m3), first, i);
      const double e5m2 = decode(Dtype::kFloat16, static_cast<std::uint8_t>(code(i)) << 8);
      CHECK(std::isnan(e5m2) ? std::isnan(floats[1][i]) : floats[1][i] == e5m2, first, i);
      wide[i] = static_cast<std::int32_t>(wide[i] * 2654435761U);
    }
    const int byte = static_cast<int>(first % 4);
    probe.byte_to_top(wide, byte, top);
    for (Index i = 0; i < probe.lanes; ++i) CHECK(top[i] == (wide[i] >> 8 * byte) << 24, first, i);
  }
}

TEST(the_peak_counts_whole_microkernels_of_work) {
  for (const Dtype dtype : kAllDtypes) {
    const Kernels& kernels = context.kernels(dtype);
    const Index sums = kernels.gemm.mr * kernels.gemm.nr_panels(kernels.gemm.mr) * kPanel;
    float sink = 0.5F;
    const Index operations = kernels.roofline.multiply_add(3, &sink);
    CHECK(operations > 0 && operations % (3 * 2 * sums * kernels.gemm.k_multiple) == 0 && std::isfinite(sink));
  }
}

}  // namespace
}  // namespace cpu_ops::test
