// The Python tests compare each ISA's dequantised weights with the package `gguf`. These compare every ISA with
// `portable`, and the GEMM with those weights.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "buffer.h"
#include "core/linear/linear.h"
#include "core/platform/dispatch.h"
#include "core/weights/quantized_panels.h"
#include "harness.h"
#include "weights.h"

namespace cpu_ops::test {
namespace {

using quantized::Codes;
using quantized::Inputs;
using quantized::kTypes;
using quantized::Scales;
using quantized::Scheme;
using quantized::Type;

constexpr Index kFirst = quantized::kFirstTypeWithBlocks;
constexpr Index kCount = std::ssize(kTypes) - kFirst;

// 12-bit codes always take integers.
Scheme scheme_of(Index n, Index k, Index type, bool integers = false) {
  const bool takes_floats = !integers && kTypes[type].codes != Codes::k12Bit;
  return {.n = n, .k = k, .type_index = type, .inputs = takes_floats ? Inputs::kFloat : Inputs::kGrouped};
}

// Random bytes, with scales that are finite and not tiny.
std::vector<std::byte> random_blocks(const Scheme& scheme) {
  const Type& type = scheme.type();
  const bool has_multipliers = type.scales == Scales::kMultipliersAsScales;
  const Dtype scale_dtype = has_multipliers || type.scales == Scales::kAffine ? Dtype::kBFloat16 : Dtype::kFloat16;
  std::vector<std::byte> blocks(scheme.n * scheme.row_bytes());
  for (std::byte& byte : blocks) byte = static_cast<std::byte>(between(0, 255));
  for (Index at = 0; at < std::ssize(blocks); at += type.block_bytes()) {
    for (Index i = 0; i < traits_of(type.scales).halves; ++i) {
      const auto half = static_cast<std::uint16_t>(encode(scale_dtype, random_value() / 512));
      std::memcpy(&blocks[at + type.halves_at + 2 * i], &half, sizeof half);
    }
    const int largest_code = 2 * traits_of(type.codes).bias - 1;
    for (Index g = 0; has_multipliers && g < 8; ++g) {
      const Index multiplier = between(1, min(16, 255 / largest_code));
      std::byte& nibbles = blocks[at + type.bytes_at + g / 2];
      nibbles = g % 2 == 0 ? std::byte(multiplier - 1) : nibbles | std::byte((multiplier - 1) << 4);
      blocks[at + type.bytes_at + 4 + g] = static_cast<std::byte>(between(0, 255 - largest_code * multiplier));
    }
    if (type.scales == Scales::kE8M0) blocks[at] = static_cast<std::byte>(between(118, 124));
  }
  return blocks;
}

Buffer dequantized(const Context& context, const Weight& weight) {
  const auto [dtype, n, k] = weight.shape();
  std::vector<Index> rows(n);
  std::iota(rows.begin(), rows.end(), 0);
  const Buffer out(dtype, n * k);
  weight.unpack_rows(context, rows, out.at());
  return out;
}

// Inputs that the kernels round to integers without loss: each range that shares a scale is whole numbers, of which the
// first is the largest that they allow, times a power of two. For a rotated weight, that holds once they are rotated,
// which takes float32, and a multiple of kRotationK.
Buffer exact_inputs(const Context& context, const Scheme& scheme, Dtype dtype, Index m) {
  const auto [kernels, scales, span] = quantized::method_for(context, scheme, dtype);
  const Index range = max(quantized::kChunk, scheme.inputs == Inputs::kFloat ? 0 : span);
  const int limit = a_limit(scales == Scales::kMultipliers ? Codes::k4BitToInt8 : scheme.type().codes);
  const Index k = scheme.k;
  const Buffer x(dtype, m * k);
  for (Index i = 0; i < x.size(); ++i) {
    const double whole =
        i % k % range == 0 ? -limit : std::trunc(random_value() * min(limit, 127)) * (limit > 127 ? 16 : 1);
    x.set(i, std::ldexp(whole, static_cast<int>((i / k + i % k / range) % 3) - (limit > 127 ? 14 : 9)));
  }
  if (scheme.type().is_rotated) context.isa->formats.quantized->rotate_back(reinterpret_cast<float*>(x.at()), x.size());
  return x;
}

Buffer multiply(const Context& context, const Weight& weight, const Buffer& x, Interval rows) {
  const auto [dtype, n, k] = weight.shape();
  const Buffer out(dtype, rows.size() * n);
  linear(context, {weight.shape(), {&weight}}, rows.size(), {.x = {x.at(rows.begin * k), k}, .out = {out.at(), n}});
  return out;
}

// Checks the product against `values`, and that the last row has the same bits by itself. An offset may cancel most of
// a product, so the error may be `roundoff` times that of the column's largest weight.
void check_product(const Context& context, const Weight& weight, const std::vector<double>& values, const Buffer& x,
                   double roundoff = 0x1p-21) {
  const auto [dtype, n, k] = weight.shape();
  const Index m = x.size() / k;
  const Buffer out = multiply(context, weight, x, {0, m});
  const std::vector<double> inputs = x.values();
  for (Index i = 0; i < m * n; ++i) {
    double sum = 0;
    double magnitudes = 0;
    double largest = 0;
    for (Index j = 0; j < k; ++j) {
      sum += inputs[i / n * k + j] * values[i % n * k + j];
      magnitudes += std::abs(inputs[i / n * k + j]);
      largest = std::max(largest, std::abs(values[i % n * k + j]));
    }
    const double slack = magnitudes * largest * roundoff;
    CHECK(std::abs(out[i] - sum) <= slack + half_step(dtype, std::abs(sum) + slack), static_cast<int>(dtype), m, n, k,
          i, out[i], sum);
  }
  CHECK(multiply(context, weight, x, {m - 1, m}).same_as(out, (m - 1) * n), static_cast<int>(dtype), m, n, k);
}

void check_blocks(const Context& context, const Scheme& scheme, const std::vector<std::byte>& blocks, const Buffer& x,
                  Dtype dtype, double roundoff = 0x1p-21) {
  const StoredWeight exact = StoredWeight::blocks(context, Dtype::kFloat32, scheme, blocks.data());
  const StoredWeight weight = StoredWeight::blocks(context, dtype, scheme, blocks.data());
  check_product(context, *weight.get(), dequantized(context, *exact.get()).values(), x, roundoff);
}

TEST(every_isa_dequantizes_blocks_alike) {
  Context portable = context;
  portable.isa = built_isas().back();
  for (Index type = kFirst; type < kFirst + kCount; ++type) {
    const Scheme scheme = scheme_of(19, 300, type, type % 2 == 0);
    const std::vector<std::byte> blocks = random_blocks(scheme);
    const auto values = [&](const Context& on) {
      return dequantized(on, *StoredWeight::blocks(on, kAllDtypes[type % kDtypes], scheme, blocks.data()).get());
    };
    CHECK(values(context).same_as(values(portable)), scheme.type().name);
  }
}

TEST(unpacking_returns_the_blocks) {
  for (Index type = kFirst; type < kFirst + kCount; ++type) {
    const Scheme scheme = scheme_of(19, 256 + kTypes[type].block_k(), type, type % 2 == 1);
    const std::vector<std::byte> blocks = random_blocks(scheme);
    std::vector<std::byte> again(blocks.size());
    std::vector<float> row_scales(scheme.n);
    const StoredWeight weight = StoredWeight::blocks(context, Dtype::kFloat32, scheme, blocks.data());
    quantized::unpack_blocks(context, scheme, weight.bytes().data(), again.data(), row_scales.data());
    CHECK(again == blocks, scheme.type().name);
  }
}

// Each size runs in place, if the ISA can, and from unpacked codes.
TEST(every_microkernel_is_right_for_every_type) {
  Tuning tuning = *context.tuning;
  Context tuned = context;
  tuned.tuning = &tuning;
  for (Index type = kFirst; type < kFirst + kCount; ++type) {
    for (Index m = 1; m <= 11; ++m) {
      if (quick() && (m + type) % 4 != 0) continue;
      for (const Index variant : {0, 1, 2}) {
        if (variant == 2 && (quick() || m < 4)) continue;
        tuning.quantized_in_place_rows = variant == 2 ? m : 0;
        const bool is_rotated = kTypes[type].is_rotated;
        const Dtype dtype = is_rotated ? Dtype::kFloat32 : kAllDtypes[(m + type + 1) / (quick() ? 4 : 1) % kDtypes];
        const Scheme scheme = scheme_of(m % 2 == 0 ? 33 : 65, is_rotated ? 320 : 256 + 11 * m, type, variant > 0);
        check_blocks(tuned, scheme, random_blocks(scheme), exact_inputs(context, scheme, dtype, m), dtype);
      }
    }
  }
}

// Some ISAs sum in int16, Winograd's sums are bytes, and 12-bit sums all but fill int32. Bytes of all zeros and of all
// ones give the codes at the two ends of most types.
TEST(a_group_of_the_largest_products_does_not_overflow) {
  for (Index type = kFirst; type < kFirst + kCount; ++type) {
    const Scheme scheme = scheme_of(4, 256, type, /*integers=*/true);
    const Type& of = scheme.type();
    std::vector<std::byte> blocks = random_blocks(scheme);
    for (Index at = 0; at < std::ssize(blocks); ++at) {
      const Index in_block = at % of.block_bytes();
      const bool is_half = in_block >= of.halves_at && in_block < of.halves_at + 2 * traits_of(of.scales).halves;
      const bool is_byte = in_block >= of.bytes_at && in_block < of.bytes_at + traits_of(of.scales).bytes;
      constexpr std::uint8_t kFills[] = {0x00, 0xff, 0x80, 0x7f};
      if (!is_half && !is_byte) blocks[at] = std::byte{kFills[at / scheme.row_bytes()]};
    }
    for (const Index m : {2, 7}) {
      const Buffer x(Dtype::kFloat32, m * scheme.k);
      for (Index i = 0; i < x.size(); ++i) x.set(i, i / scheme.k % 2 == 0 ? 1 : -1);
      if (of.is_rotated) context.isa->formats.quantized->rotate_back(reinterpret_cast<float*>(x.at()), x.size());
      Tuning tuning = *context.tuning;
      tuning.quantized_in_place_rows = 0;
      Context unpacking = context;
      unpacking.tuning = &tuning;
      check_blocks(unpacking, scheme, blocks, x, Dtype::kFloat32, of.codes == Codes::k12Bit ? 0x1p-13 : 0x1p-16);
    }
  }
}

TEST(no_tuning_record_changes_a_bit_of_a_layer_of_blocks) {
  for (Index round = 0; round < (quick() ? 1 : 4) * kCount; ++round) {
    const Dtype dtype = kAllDtypes[round % kDtypes];
    const Scheme scheme = scheme_of(between(1, 100), between(200, 1300), kFirst + round % kCount, between(0, 1) == 1);
    const StoredWeight weight = StoredWeight::blocks(context, dtype, scheme, random_blocks(scheme).data());
    const Index m = up_to(30);
    const Buffer x = Buffer::random(dtype, m * scheme.k);
    const Tuning tuning = random_tuning();
    Context tuned = with_threads(context, between(1, 4));
    tuned.tuning = &tuning;
    tuned.caches = plausible({16 << 10, 128 << 10});
    CHECK(multiply(tuned, *weight.get(), x, {0, m}).same_as(multiply(context, *weight.get(), x, {0, m})), round);
  }
}

TEST(arrays_take_grouped_inputs) {
  for (Index round = 0; round < 12; ++round) {
    const bool is_int4 = round % 2 == 0;
    const Index group = std::array{32, 96, 600}[round % 3];
    const Scheme scheme = {.n = 35,
                           .k = 600,
                           .type_index = is_int4 ? quantized::kInt4 : quantized::kInt8,
                           .group_size = group,
                           .inputs = Inputs::kGrouped,
                           .scale_dtype = kAllDtypes[round / 4],
                           .has_zero_points = round % 4 >= 2};
    const auto random_codes = [&](Index count) {
      std::vector<std::int8_t> codes(count);
      for (std::int8_t& code : codes) code = static_cast<std::int8_t>(is_int4 ? between(-8, 7) : between(-128, 127));
      return codes;
    };
    const std::vector codes = random_codes(scheme.n * scheme.k);
    const std::vector zeros = random_codes(scheme.n * scheme.groups());
    const Buffer scales = Buffer::random(scheme.scale_dtype, std::ssize(zeros), 0x1p-8);
    std::vector<double> values(codes.size());
    for (Index i = 0; i < std::ssize(codes); ++i) {
      const Index g = i / scheme.k * scheme.groups() + i % scheme.k / group;
      values[i] = (codes[i] - (scheme.has_zero_points != 0 ? zeros[g] : 0)) * scales[g];
    }
    const Dtype dtype = kAllDtypes[round % kDtypes];
    const StoredWeight weight = StoredWeight::quantized(
        context, dtype, scheme,
        {std::as_bytes(std::span(codes)).data(), scales.at(), std::as_bytes(std::span(zeros)).data()});
    check_product(context, *weight.get(), values, exact_inputs(context, scheme, dtype, 1 + round % 7));
  }
}

// Rounding uniform weights to 2^bits evenly spaced values would leave a relative error of 2^-bits. Rotated, they are
// normally distributed, which costs up to a bit.
TEST(quantizing_is_as_accurate_as_the_bits_allow) {
  for (const auto& [name, bits] :
       {std::pair("ROT4", 3.7), {"ROT5", 4.65}, {"ROT6", 5.8}, {"ROT8", 7.1}, {"INT12", 11.9}}) {
    for (const Dtype dtype : kAllDtypes) {
      const Scheme scheme = scheme_of(19, 300, quantized::find_type("test", name), dtype == Dtype::kBFloat16);
      const Buffer weight = Buffer::random(dtype, scheme.n * scheme.k);
      const Guarded packed(quantized::size_bytes(context, "test", scheme));
      const std::span bytes(packed.data(), quantized::size_bytes(context, "test", scheme));
      std::ranges::fill(bytes, std::byte{0});
      quantized::quantize(context, scheme, dtype, {weight.at(), scheme.k}, packed.data());
      const Buffer rounded = dequantized(context, *open_weight(context, "test", bytes, Dtype::kFloat32));
      double error = 0;
      double norm = 0;
      for (Index i = 0; i < weight.size(); ++i) {
        error += std::pow(rounded[i] - weight[i], 2);
        norm += std::pow(weight[i], 2);
      }
      CHECK(std::sqrt(error / norm) < std::exp2(-bits), name, std::sqrt(error / norm));
    }
  }
}

TEST(a_weight_of_blocks_with_a_damaged_header_is_refused_or_stays_in_its_memory) {
  for (Index round = 0; round < 20 * kCount; ++round) {
    const Scheme scheme = scheme_of(20, 300, kFirst + round % kCount, round % 2 == 0);
    const StoredWeight stored = StoredWeight::blocks(context, Dtype::kFloat32, scheme, random_blocks(scheme).data());
    stored.bytes()[between(0, 79)] ^= static_cast<std::byte>(1 << between(0, 7));
    std::unique_ptr<Weight> weight;
    if (!refusal([&] { weight = open_weight(context, "test", stored.bytes(), Dtype::kFloat32); }).empty()) continue;
    CHECK(weight->shape().panels() == 2 && weight->shape().k <= 320, round);
    multiply(context, *weight, Buffer::random(Dtype::kFloat32, 2 * weight->shape().k), {0, 2});
  }
}

}  // namespace
}  // namespace cpu_ops::test
