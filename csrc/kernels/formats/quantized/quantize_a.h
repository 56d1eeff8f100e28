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
  typename V::Floats negated_low = {};   // Negated, because the vector type has max() but no min().
  typename V::Floats nan_or_zeros = {};  // Infinity and NaN give NaN when they are multiplied by zero.
  const auto include = [&](typename V::Floats x) CPU_OPS_INLINE_LAMBDA {
    high = V::max(high, x);
    negated_low = V::max(negated_low, -x);
    nan_or_zeros = V::fma(x, typename V::Floats{}, nan_or_zeros);
  };
  Index k = 0;
  for (; !by_k && k + kChunk <= k_size; k += kChunk) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kChunk; i += V::kLanes) include(V::load(as<T>(row) + k + i));
  }
  for (; k < k_size; k += V::kLanes) {
    const auto x = load_some<V>(as<T>(row) + k, k_size - k);
    include(by_k ? x * load_some<V>(as<T>(by_k) + k, k_size - k) : x);
  }
  const float nan_or_zero = V::reduce_sum(nan_or_zeros);
  return {nan_or_zero - V::reduce_max(negated_low), nan_or_zero + V::reduce_max(high)};
}

// Stores a chunk of codes, each of which is in a 32-bit lane.
template <class V, class PackedA, int kVectors>
CPU_OPS_INLINE void store_codes(PackedA* to, const typename V::Bits (&codes)[kVectors]) {
  if constexpr (sizeof(PackedA) == 2) {
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      // This is the order in which Int16DotAccumulators reads A.
      V::store_as_uint16(to + v * V::kLanes, swap_middle_lanes(codes[v]) & 0xffff);
    }
  } else if constexpr (V::kLanes == 4) {
    // Four of these narrow vectors make one store.
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; v += 4) {
      write(to + v * V::kLanes,
            low_halves<2>(low_halves<4>(codes[v], codes[v + 1]), low_halves<4>(codes[v + 2], codes[v + 3])));
    }
  } else {
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) V::store_low_bytes(to + v * V::kLanes, codes[v]);
  }
}

// PackedA is int8, or int16 for the microkernels that need it. The values are in the range of int8 either way.
template <class V, class T, class PackedA, class Order>
void quantize_a(const QuantizeA& arguments) {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  // Without this copy, the compiler would have to assume that each store might change the arguments.
  const QuantizeA task = arguments;
  const T* const by_k = as<T>(task.scaling.by_k);

  for (Index r = 0; r < task.m; ++r) {
    const T* const from = as<T>(task.x.data) + r * task.x.stride;
    const typename Order::RowWriter writer(task.a, task.m, r);
    std::int32_t* prefix_sum = task.prefix_sums.data + r * task.prefix_sums.stride;
    const float by_row = by_k ? task.scaling.by_row[r] : 1;
    const Floats scale = V::broadcast(task.scales[r]);
    const auto zero_point = static_cast<float>(task.zero_points[r]);
    const Floats low = V::broadcast(-128 - zero_point);
    const Floats high = V::broadcast(127 - zero_point);
    const std::uint32_t zero_point_less_rounder = task.zero_points[r] - bit_cast<std::uint32_t>(kIntegerRounder);
    *prefix_sum = 0;
    // load(i) returns the chunk's values from number i on.
    const auto quantize_chunk = [&](Index chunk, auto load) CPU_OPS_INLINE_LAMBDA {
      Bits sum = {};
      Bits codes[kChunk / V::kLanes];
      CPU_OPS_UNROLL
      for (int i = 0; i < kChunk; i += V::kLanes) {
        Floats x = load(i) / scale;
        x = x < high ? x : high;  // This also replaces a NaN by `high`.
        codes[i / V::kLanes] = bit_cast<Bits>(V::max(x, low) + kIntegerRounder) + zero_point_less_rounder;
        sum += codes[i / V::kLanes];
      }
      writer.template write<kChunk>(chunk, [&](PackedA* to) CPU_OPS_INLINE_LAMBDA { store_codes<V>(to, codes); });
      const auto sums = __builtin_convertvector(bit_cast<typename V::Ints>(sum), Floats);
      prefix_sum[1] = prefix_sum[0] + static_cast<std::int32_t>(V::reduce_sum(sums));
      ++prefix_sum;
    };
    Index chunk = 0;
    for (; !by_k && chunk + kChunk <= task.k; chunk += kChunk) {
      quantize_chunk(chunk, [&](int i) CPU_OPS_INLINE_LAMBDA { return V::load(from + chunk + i); });
    }
    for (; chunk < task.k; chunk += kChunk) {
      // Past the end of the row this loads zeros, which are quantised to the zero point. B's padding is zero too.
      const auto load = [&](const T* row, Index k) CPU_OPS_INLINE_LAMBDA {
        if (chunk + kChunk <= task.k) [[likely]]
          return V::load(row + k);
        return k < task.k ? load_some<V>(row + k, task.k - k) : Floats{};
      };
      quantize_chunk(chunk, [&](int i) CPU_OPS_INLINE_LAMBDA {
        return by_k ? load(from, chunk + i) * load(by_k, chunk + i) * by_row : load(from, chunk + i);
      });
    }
  }
}

}  // namespace
}  // namespace cpu_ops::quantized
