// Quantising activations to int8. The core calls find_range() on each row, derives the row's scale and zero point, and
// then calls quantize_a() in place of pack_a().
#pragma once

#include "contract/formats/quantized.h"
#include "kernels/simd/vector.h"

namespace cpu_ops::quantized {
namespace {

template <class V, class T>
Range find_range(const std::byte* row, const std::byte* by_k, Index k_size) {
  typename V::Floats high = {};
  typename V::Floats negated_low = {};  // Negated, because the vector type has max() but no min().
  typename V::Ints not_finite = {};
  for (Index k = 0; k < k_size; k += V::kLanes) {
    auto x = load_some<V>(as<T>(row) + k, k_size - k);
    if (by_k) x *= load_some<V>(as<T>(by_k) + k, k_size - k);
    high = V::max(high, x);
    negated_low = V::max(negated_low, -x);
    not_finite |= x * 0.0F != 0;  // Infinity and NaN give NaN when they are multiplied by zero.
  }
  const float nan_or_zero = V::reduce_sum(not_finite ? V::broadcast(__builtin_nanf("")) : typename V::Floats{});
  return {nan_or_zero - V::reduce_max(negated_low), nan_or_zero + V::reduce_max(high)};
}

// Puts each four lanes in the order 0, 2, 1, 3, in which Int16DotAccumulators reads A.
template <class Value, int... kAt>
CPU_OPS_INLINE Value swap_middle_lanes(Value x, std::integer_sequence<int, kAt...> /*lanes*/) {
  return shuffle<(kAt % 4 == 1 ? kAt + 1 : kAt % 4 == 2 ? kAt - 1 : kAt)...>(x, x);
}

// PackedA is int8, or int16 for the microkernels that need it. The values are in the range of int8 either way.
template <class V, class T, class PackedA>
void quantize_a(const QuantizeA& arguments) {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  // Floats of this size are 1 apart. So adding it rounds to the nearest integer, with ties to even, and leaves that
  // integer's two's complement in the low bits of the sum.
  constexpr float kRounder = 0x1.8p23F;
  // Without this copy, the compiler would have to assume that each store might change the arguments.
  const QuantizeA task = arguments;
  const T* const by_k = as<T>(task.scaling.by_k);

  for (Index r = 0; r < task.m; ++r) {
    const T* const from = as<T>(task.x.data) + r * task.x.stride;
    PackedA* const to = as<PackedA>(task.a.data) + r * task.a.stride;
    std::int32_t* prefix_sum = task.prefix_sums.data + r * task.prefix_sums.stride;
    const float by_row = by_k ? task.scaling.by_row[r] : 1;
    const Floats scale = V::broadcast(task.scales[r]);
    const auto zero_point = static_cast<float>(task.zero_points[r]);
    const Floats low = V::broadcast(-128 - zero_point);
    const Floats high = V::broadcast(127 - zero_point);
    *prefix_sum = 0;
    for (Index chunk = 0; chunk < task.k; chunk += kChunk, ++prefix_sum) {
      // Past the end of the row this loads zeros, which are quantised to the zero point. B's padding is zero too.
      const auto load = [&](const T* row, Index k) CPU_OPS_INLINE_LAMBDA {
        if (chunk + kChunk <= task.k) [[likely]]
          return V::load(row + k);
        return k < task.k ? load_some<V>(row + k, task.k - k) : Floats{};
      };
      Floats sum = {};
      CPU_OPS_UNROLL
      for (Index i = 0; i < kChunk; i += V::kLanes) {
        const Index k = chunk + i;
        Floats x = (by_k ? load(from, k) * load(by_k, k) * by_row : load(from, k)) / scale;
        x = x < high ? x : high;  // This also replaces a NaN by `high`.
        x = V::max(x, low) + kRounder + zero_point;
        sum += x - kRounder;
        if constexpr (sizeof(PackedA) == 2) {
          V::store_as_uint16(
              to + k, swap_middle_lanes(bit_cast<Bits>(x), std::make_integer_sequence<int, V::kLanes>()) & 0xffff);
        } else {
          V::store_low_bytes(to + k, bit_cast<Bits>(x));
        }
      }
      prefix_sum[1] = prefix_sum[0] + static_cast<std::int32_t>(V::reduce_sum(sum));
    }
  }
}

}  // namespace
}  // namespace cpu_ops::quantized
