// The Python tests compare each ISA's dequantised weights with the package `gguf`. These compare every ISA with
// `portable`, and the GEMM with those weights.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "buffer.h"
#include "core/linear/linear.h"
#include "core/platform/dispatch.h"
#include "harness.h"
#include "weights.h"

namespace cpu_ops::test {
namespace {

using grouped::GgufType;
using grouped::kGgufTypes;
using grouped::Scheme;

constexpr Index kTypes = std::ssize(kGgufTypes);

// Random bytes, with scales that are finite and not tiny.
std::vector<std::byte> random_blocks(const Scheme& scheme) {
  const GgufType& type = scheme.type();
  std::vector<std::byte> blocks(scheme.n * scheme.row_bytes());
  for (std::byte& byte : blocks) byte = static_cast<std::byte>(between(0, 255));
  for (Index at = 0; at < std::ssize(blocks); at += type.block_bytes()) {
    for (Index i = 0; i < traits_of(type.scales).halves; ++i) {
      const auto half = static_cast<std::uint16_t>(encode(Dtype::kFloat16, random_value() / 512));
      std::memcpy(&blocks[at + type.halves_at + 2 * i], &half, sizeof half);
    }
    if (type.scales == grouped::Scales::kE8M0) blocks[at] = static_cast<std::byte>(between(118, 124));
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

// Each chunk of x is whole numbers of which the largest is 127, times a power of two. So int8 holds it exactly.
Buffer exact_inputs(Dtype dtype, Index m, Index k) {
  const Buffer x(dtype, m * k);
  for (Index i = 0; i < x.size(); ++i) {
    const double whole = i % k % grouped::kChunk == 0 ? -127 : std::trunc(random_value() * 127);
    x.set(i, std::ldexp(whole, static_cast<int>((i / k + i % k / grouped::kChunk) % 3) - 9));
  }
  return x;
}

Buffer multiply(const Context& context, const Weight& weight, const Buffer& x, Interval rows) {
  const auto [dtype, n, k] = weight.shape();
  const Buffer out(dtype, rows.size() * n);
  linear(context, {weight.shape(), {&weight}}, rows.size(), {.x = {x.at(rows.begin * k), k}, .out = {out.at(), n}});
  return out;
}

// Checks the product against `values`, and that the last row has the same bits by itself.
void check_product(const Context& context, const Weight& weight, const std::vector<double>& values, const Buffer& x) {
  const auto [dtype, n, k] = weight.shape();
  const Index m = x.size() / k;
  const Buffer out = multiply(context, weight, x, {0, m});
  const std::vector<double> inputs = x.values();
  for (Index i = 0; i < m * n; ++i) {
    double sum = 0;
    double slack = 0;
    for (Index j = 0; j < k; ++j) {
      const double product = inputs[i / n * k + j] * values[i % n * k + j];
      sum += product;
      slack += std::abs(product) * 0x1p-18;
    }
    CHECK(std::abs(out[i] - sum) <= slack + half_step(dtype, std::abs(sum) + slack), static_cast<int>(dtype), m, n, k,
          i, out[i], sum);
  }
  CHECK(multiply(context, weight, x, {m - 1, m}).same_as(out, (m - 1) * n), static_cast<int>(dtype), m, n, k);
}

void check_blocks(const Context& context, const Scheme& scheme, const std::vector<std::byte>& blocks, const Buffer& x,
                  Dtype dtype) {
  const StoredWeight exact = StoredWeight::grouped(context, Dtype::kFloat32, scheme, blocks.data());
  const StoredWeight weight = StoredWeight::grouped(context, dtype, scheme, blocks.data());
  check_product(context, *weight.get(), dequantized(context, *exact.get()).values(), x);
}

TEST(every_isa_dequantizes_gguf_blocks_alike) {
  Context portable = context;
  portable.isa = built_isas().back();
  for (Index type = 0; type < kTypes; ++type) {
    const Scheme scheme = {19, 300, type};
    const std::vector<std::byte> blocks = random_blocks(scheme);
    const auto values = [&](const Context& on) {
      return dequantized(on, *StoredWeight::grouped(on, kAllDtypes[type % kDtypes], scheme, blocks.data()).get());
    };
    CHECK(values(context).same_as(values(portable)), scheme.type().name);
  }
}

TEST(unpacking_returns_the_gguf_blocks) {
  for (Index type = 0; type < kTypes; ++type) {
    const Scheme scheme = {19, 256 + kGgufTypes[type].block_k(), type};
    const std::vector<std::byte> blocks = random_blocks(scheme);
    std::vector<std::byte> again(blocks.size());
    std::vector<float> row_scales(scheme.n);
    const StoredWeight weight = StoredWeight::grouped(context, Dtype::kFloat32, scheme, blocks.data());
    grouped::unpack(context, scheme, weight.bytes().data(), again.data(), row_scales.data());
    CHECK(again == blocks, scheme.type().name);
  }
}

TEST(every_grouped_microkernel_is_right) {
  for (Index type = 0; type < kTypes; ++type) {
    for (Index m = 1; m <= 8; ++m) {
      if (quick() && (m + type) % 3 != 0) continue;
      for (const Index int8_inputs : {0, 1}) {
        const Dtype dtype = kAllDtypes[(m + type + 1) / (quick() ? 3 : 1) % kDtypes];
        const Scheme scheme = {m % 2 == 0 ? 33 : 65, 256 + 11 * m, type, int8_inputs};
        check_blocks(context, scheme, random_blocks(scheme), exact_inputs(dtype, m, scheme.k), dtype);
      }
    }
  }
}

// Some ISAs sum in int16. Bytes of all zeros and of all ones give the codes at the two ends of most types.
TEST(a_group_of_the_largest_products_does_not_overflow) {
  for (Index type = 0; type < kTypes; ++type) {
    const Scheme scheme = {4, 256, type, 1};
    const GgufType& of = scheme.type();
    std::vector<std::byte> blocks = random_blocks(scheme);
    for (Index at = 0; at < std::ssize(blocks); ++at) {
      const Index in_block = at % of.block_bytes();
      const bool is_half = in_block >= of.halves_at && in_block < of.halves_at + 2 * traits_of(of.scales).halves;
      const bool is_byte = in_block >= of.bytes_at && in_block < of.bytes_at + traits_of(of.scales).bytes;
      constexpr std::uint8_t kFills[] = {0x00, 0xff, 0x80, 0x7f};
      if (!is_half && !is_byte) blocks[at] = std::byte{kFills[at / scheme.row_bytes()]};
    }
    const Buffer x(Dtype::kFloat32, 2 * scheme.k);
    for (Index i = 0; i < x.size(); ++i) x.set(i, i < scheme.k ? 127 : -127);
    check_blocks(context, scheme, blocks, x, Dtype::kFloat32);
  }
}

TEST(no_tuning_record_changes_a_bit_of_a_grouped_layer) {
  for (Index round = 0; round < (quick() ? 1 : 4) * kTypes; ++round) {
    const Dtype dtype = kAllDtypes[round % kDtypes];
    const Scheme scheme = {between(1, 100), between(200, 1300), round % kTypes, between(0, 1)};
    const StoredWeight weight = StoredWeight::grouped(context, dtype, scheme, random_blocks(scheme).data());
    const Index m = up_to(30);
    const Buffer x = Buffer::random(dtype, m * scheme.k);
    const Tuning tuning = random_tuning();
    Context tuned = with_threads(context, between(1, 4));
    tuned.tuning = &tuning;
    tuned.caches = plausible({16 << 10, 128 << 10});
    CHECK(multiply(tuned, *weight.get(), x, {0, m}).same_as(multiply(context, *weight.get(), x, {0, m})), round);
  }
}

TEST(the_quantized_format_takes_grouped_inputs) {
  for (Index round = 0; round < 12; ++round) {
    const bool is_int4 = round % 2 == 0;
    const Index group = std::array{32, 96, 600}[round % 3];
    const quantized::Scheme scheme = {.n = 35,
                                      .k = 600,
                                      .group_size = group,
                                      .code = is_int4 ? quantized::Code::kInt4 : quantized::Code::kInt8,
                                      .inputs = quantized::Inputs::kInt8Grouped,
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
      values[i] = (codes[i] - (scheme.has_zero_points ? zeros[g] : 0)) * scales[g];
    }
    const Dtype dtype = kAllDtypes[round % kDtypes];
    const StoredWeight weight = StoredWeight::quantized(
        context, dtype, scheme,
        {std::as_bytes(std::span(codes)).data(), scales.at(), std::as_bytes(std::span(zeros)).data()});
    check_product(context, *weight.get(), values, exact_inputs(dtype, 1 + round % 7, scheme.k));
  }
}

// Rounding uniform weights to 2^bits evenly spaced values would leave a relative error of 2^-bits.
TEST(quantizing_is_as_accurate_as_the_bits_allow) {
  for (const auto& [name, bits] : {std::pair("Q4_K", 4), {"Q5_K", 5}, {"Q6_K", 6}, {"Q8_0", 8}}) {
    for (const Dtype dtype : kAllDtypes) {
      const Scheme scheme = {19, 300, grouped::find_type("test", name)};
      const Buffer weight = Buffer::random(dtype, scheme.n * scheme.k);
      const Guarded packed(grouped::size_bytes("test", scheme));
      const std::span bytes(packed.data(), grouped::size_bytes("test", scheme));
      std::ranges::fill(bytes, std::byte{0});
      grouped::quantize(context, scheme, dtype, {weight.at(), scheme.k}, packed.data());
      const Buffer rounded = dequantized(context, *open_weight(context, "test", bytes, Dtype::kFloat32));
      double error = 0;
      double norm = 0;
      for (Index i = 0; i < weight.size(); ++i) {
        error += std::pow(rounded[i] - weight[i], 2);
        norm += std::pow(weight[i], 2);
      }
      CHECK(std::sqrt(error / norm) < std::ldexp(1.0, -bits), name, std::sqrt(error / norm));
    }
  }
}

TEST(a_grouped_weight_with_a_damaged_header_is_refused_or_stays_in_its_memory) {
  for (Index round = 0; round < 40 * kTypes; ++round) {
    const Scheme scheme = {20, 300, round % kTypes, round % 2};
    const StoredWeight stored = StoredWeight::grouped(context, Dtype::kFloat32, scheme, random_blocks(scheme).data());
    stored.bytes()[between(0, 71)] ^= static_cast<std::byte>(1 << between(0, 7));
    std::unique_ptr<Weight> weight;
    if (!refusal([&] { weight = open_weight(context, "test", stored.bytes(), Dtype::kFloat32); }).empty()) continue;
    CHECK(weight->shape().panels() == 2 && weight->shape().k <= 320, round);
    multiply(context, *weight, Buffer::random(Dtype::kFloat32, 2 * weight->shape().k), {0, 2});
  }
}

}  // namespace
}  // namespace cpu_ops::test
