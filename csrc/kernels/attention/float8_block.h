// Writing keys and values to a float8 cache. Its blocks have the layout of kv_block.h, with a k_multiple of 1.
#pragma once

#include "kernels/attention/kv_block.h"

namespace cpu_ops {
namespace {

// Rounds to the float8 type T, to nearest even, and returns the result in the low byte of each lane. A value that is
// too large, infinity included, becomes the largest finite one. NaN stays NaN.
template <class V, class T>
CPU_OPS_INLINE typename V::Bits round_to_float8(typename V::Floats x) {
  using Bits = typename V::Bits;
  constexpr bool kE4M3 = std::is_same_v<T, Float8E4M3>;
  constexpr int kDropped = kE4M3 ? 20 : 21;  // The low bits of a float32's mantissa that T lacks.
  constexpr std::uint32_t kRebias = (127 - (kE4M3 ? 7 : 15)) << 23;
  constexpr auto kLargest = __builtin_bit_cast(std::uint32_t, kE4M3 ? 448.0F : 57344.0F);
  // Floats of this size are as far apart as T's denormals. So adding it rounds to a denormal, and leaves that in the
  // low bits of the sum.
  constexpr float kRounder = kE4M3 ? 0x1p14F : 0x1p7F;

  Bits magnitude = bit_cast<Bits>(x) & 0x7fffffff;
  magnitude = magnitude < kLargest ? magnitude : kLargest + Bits{};
  const Bits normal = (magnitude - kRebias + (1 << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1)) >> kDropped;
  const Bits denormal =
      bit_cast<Bits>(bit_cast<typename V::Floats>(magnitude) + kRounder) - bit_cast<std::uint32_t>(kRounder);
  const Bits code = x != x ? 0x7f + Bits{} : magnitude < kRebias + (1 << 23) ? denormal : normal;
  return code | (bit_cast<Bits>(x) >> 24 & 0x80);
}

template <class V, class T, class Float8>
void write_float8_block(const CacheWrite& task) {
  static_assert(V::kKMultiple == 1);
  const Index head_size = task.shape.head_size;
  auto* const block = as<Float8>(task.block);
  Float8 row[kMaxHeadSize];
  const auto round_row = [&](Rows<const std::byte> rows, Index i, float scale) {
    for (Index d = 0; d < head_size; d += V::kLanes) {
      V::store_low_bytes(row + d, round_to_float8<V, Float8>(
                                      load_some<V>(as<T>(rows.data) + i * rows.stride + d, head_size - d) / scale));
    }
  };
  for (Index i = 0; i < task.count; ++i) {
    const Index slot = task.offset + i;
    round_row(task.keys, i, task.key_scale);
    Float8* const key = block + key_offset(task.shape, round_down(slot, kPanel)) + slot % kPanel;
    for (Index d = 0; d < head_size; ++d) key[d * kPanel] = row[d];
    round_row(task.values, i, task.value_scale);
    for (Index d = 0; d < head_size; d += kPanel)
      copy(block + value_offset(task.shape, slot, d), row + d, value_width(task.shape, d));
  }
}

}  // namespace
}  // namespace cpu_ops
