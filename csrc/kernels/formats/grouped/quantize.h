// Quantising float weights to Q4_K, Q5_K, Q6_K or Q8_0. Each lane works on a row of the weight by itself.
//
// Mapping a group's extremes to the first and last code is rarely best. A slightly finer grid clips one weight and
// rounds all the others less, and some grids just happen to lie closer to the weights. So each group tries several
// grids, refits each to its codes by least squares, and keeps the one with the least error.
#pragma once

#include "kernels/formats/grouped/codes.h"

namespace cpu_ops::grouped {
namespace {

template <class V, Codes kCodes>
class Quantizer {
 public:
  using Floats = typename V::Floats;

  // `x` is a block of one vector of columns. `block` and `column` say where it goes.
  static void quantize(const Floats* x, Index k_size, std::byte* block, int column) {
    const Index groups = k_size / kGroup;
    Grid grids[kBlock / kGroup] = {};
    if constexpr (kCodes == Codes::k8Bit) {
      for (Index g = 0; g < groups; ++g) {
        const auto [low, high] = extremes(x + g * kGroup);
        grids[g].scale = store_half(block + g * record_bytes(kScales), 0, column, V::max(-low, high) / 127);
      }
    } else {
      for (Index g = 0; g < groups; ++g) grids[g] = search(x + g * kGroup);
      round_grids(x, groups, grids, block, column);
    }
    std::byte* const chunks = block + codes_at(kScales, k_size) + column * kQuadK;
    for (Index k = 0; k < k_size; k += kGroup) store_codes(x + k, grids[k / kGroup], k, chunks);
  }

 private:
  using Bits = typename V::Bits;
  static constexpr CodeTraits kTraits = traits_of(kCodes);
  static constexpr int kGroup = kTraits.group;
  static constexpr bool kHasOffsets = kCodes == Codes::k4Bit || kCodes == Codes::k5Bit;
  static constexpr Scales kScales = kHasOffsets ? Scales::kQ4K : kCodes == Codes::k6Bit ? Scales::kQ6K : Scales::kHalf;

  // The range of the integer that a scale multiplies.
  static constexpr float kLowest = kHasOffsets ? 0 : -kTraits.bias;
  static constexpr float kHighest = kLowest + 2 * kTraits.bias - 1;

  // The weights that a group can have are scale * integer + offset. The offset is never positive.
  struct Grid {
    Floats scale;
    Floats offset;
  };

  // The best grid so far.
  struct Best {
    Floats first = {};
    Floats second = {};
    Floats error = V::broadcast(kInfinity);

    CPU_OPS_INLINE void offer(Floats new_first, Floats new_second, Floats new_error) {
      const auto is_better = new_error < error;
      first = is_better ? new_first : first;
      second = is_better ? new_second : second;
      error = is_better ? new_error : error;
    }
  };

  CPU_OPS_INLINE static Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
  CPU_OPS_INLINE static Floats rounded(Floats x) { return x + kIntegerRounder - kIntegerRounder; }
  CPU_OPS_INLINE static Floats clamped(Floats x, float low, float high) {
    return smaller(V::max(x, V::broadcast(low)), V::broadcast(high));
  }

  // It gives 0 for a divisor so small that the quotient might overflow.
  CPU_OPS_INLINE static Floats inverse_of(Floats x) { return V::max(x, -x) > 0x1p-100F ? 1 / x : Floats{}; }

  // Rounds weights to the integers of a grid.
  struct Rounding {
    CPU_OPS_INLINE explicit Rounding(const Grid& grid) : factor(inverse_of(grid.scale)), added(-grid.offset * factor) {}
    CPU_OPS_INLINE Floats operator()(Floats x) const {
      return rounded(clamped(V::fma(x, factor, added), kLowest, kHighest));
    }

    Floats factor;
    Floats added;
  };

  struct Extremes {
    Floats low;
    Floats high;
  };

  // They include zero.
  CPU_OPS_INLINE static Extremes extremes(const Floats* x) {
    Extremes range = {};
    for (int i = 0; i < kGroup; ++i) range = {smaller(range.low, x[i]), V::max(range.high, x[i])};
    return range;
  }

  static Floats squared_error(const Floats* x, const Grid& grid) {
    const Rounding round(grid);
    Floats sum = {};
    for (int i = 0; i < kGroup; ++i) {
      const Floats error = V::fma(round(x[i]), grid.scale, grid.offset) - x[i];
      sum = V::fma(error, error, sum);
    }
    return sum;
  }

  // Keeps the integers that `grid` gives, and fits a scale and an offset to them. It offers the result to `best`, with
  // its squared error less the sum of the squared weights, which all grids share.
  static void refit(const Floats* x, Floats sum_x, const Grid& grid, Best& best) {
    const Rounding round(grid);
    Floats sum_q = {};
    Floats sum_qq = {};
    Floats sum_qx = {};
    for (int i = 0; i < kGroup; ++i) {
      const Floats q = round(x[i]);
      sum_q += q;
      sum_qq = V::fma(q, q, sum_qq);
      sum_qx = V::fma(q, x[i], sum_qx);
    }
    Floats offset = {};
    if constexpr (kHasOffsets) {
      const Floats free_scale = (kGroup * sum_qx - sum_q * sum_x) * inverse_of(kGroup * sum_qq - sum_q * sum_q);
      offset = smaller((sum_x - free_scale * sum_q) / kGroup, Floats{});
    }
    const Floats scale = (sum_qx - offset * sum_q) * inverse_of(sum_qq);
    best.offer(scale, offset, -(scale * sum_qx + offset * sum_x));
  }

  static Grid search(const Floats* x) {
    const auto [low, high] = extremes(x);
    Floats sum_x = {};
    for (int i = 0; i < kGroup; ++i) sum_x += x[i];
    Best best;
    if constexpr (kHasOffsets) {
      // How far each extreme lies beyond the last point of the grid, in steps.
      constexpr float kOverhangs[] = {-0.3F, 0, 0.3F, 0.6F};
      for (const float below : kOverhangs) {
        for (const float above : kOverhangs) {
          const Floats step = (high - low) / (kHighest + below + above);
          refit(x, sum_x, {step, low + below * step}, best);
        }
      }
      refit(x, sum_x, {best.first, best.second}, best);
    } else {
      // The integers reach one further below zero than above it, so the largest weight goes to the negative end.
      const Floats largest = high > -low ? high : low;
      for (int i = 0; i < 12; ++i)
        refit(x, sum_x, {largest / (kLowest - 0.6F + 0.3F * static_cast<float>(i)), Floats{}}, best);
    }
    return {best.first, best.second};
  }

  // Stores float16 field `i` of a record, and returns it as it was rounded.
  CPU_OPS_INLINE static Floats store_half(std::byte* record, int i, int column, Floats x) {
    Float16* const to = as<Float16>(record) + i * kPanel + column;
    V::store(to, x);
    return V::load(to);
  }

  CPU_OPS_INLINE static Bits to_bits(Floats integers) {
    return bit_cast<Bits>(__builtin_convertvector(integers, typename V::Ints));
  }

  // Makes the grids multiples of the block's two float16, and stores its record. Of the multiples on either side of a
  // group's scale and offset, it takes those with the least error.
  static void round_grids(const Floats* x, Index groups, Grid* grids, std::byte* record, int column) {
    constexpr float kMost = kHasOffsets ? 63 : 127;
    Grid largest = {};
    for (Index g = 0; g < groups; ++g) {
      largest = {V::max(largest.scale, V::max(grids[g].scale, -grids[g].scale)),
                 V::max(largest.offset, -grids[g].offset)};
    }
    // The denormals of float16 are 2^-24 apart. Half of that keeps a small unit from being rounded far down.
    const Floats d = store_half(record, 0, column, largest.scale / kMost + 0x1p-25F);
    const Floats dmin = kHasOffsets ? store_half(record, 1, column, largest.offset / kMost + 0x1p-25F) : Floats{};

    Bits scales[kBlock / kGroup] = {};
    Bits mins[kBlock / kGroup] = {};
    for (Index g = 0; g < groups; ++g) {
      Best best;
      for (int i = 0; i < (kHasOffsets ? 4 : 2); ++i) {
        const float scale_side = i % 2 == 0 ? -0.5F : 0.5F;
        const float min_side = i < 2 ? -0.5F : 0.5F;
        const Floats s = rounded(clamped(grids[g].scale * inverse_of(d) + scale_side, kHasOffsets ? 0 : -kMost, kMost));
        const Floats t = rounded(clamped(-grids[g].offset * inverse_of(dmin) + min_side, 0, kMost));
        best.offer(s, t, squared_error(x + g * kGroup, {d * s, -dmin * t}));
      }
      grids[g] = {d * best.first, -dmin * best.second};
      scales[g] = to_bits(best.first);
      mins[g] = to_bits(best.second);
    }

    const auto store_byte = [&](int i, Bits bytes) CPU_OPS_INLINE_LAMBDA {
      V::store_low_bytes(record + (2 * traits_of(kScales).halves + i) * kPanel + column, bytes);
    };
    if constexpr (kHasOffsets) {
      for (int g = 0; g < 4; ++g) {
        store_byte(g, scales[g] | scales[g + 4] >> 4 << 6);
        store_byte(g + 4, mins[g] | mins[g + 4] >> 4 << 6);
        store_byte(g + 8, (scales[g + 4] & 15) | mins[g + 4] << 4);
      }
    } else {
      for (int g = 0; g < kBlock / kGroup; ++g) store_byte(g, scales[g]);
    }
  }

  // The inverse of load_plane(). `bits` has kBits bits at the low end of each byte.
  template <int kBits>
  CPU_OPS_INLINE static void add_to_plane(std::byte* plane, Index quad, Bits bits) {
    std::byte* const line = plane + quad / (8 / kBits) * kCacheLine;
    write(line, read<Bits>(line) | (bits & ((1U << kBits) - 1) * 0x01010101)
                                       << static_cast<int>(quad % (8 / kBits) * kBits));
  }

  // Stores the codes of the group that starts at `k` of the block.
  static void store_codes(const Floats* x, const Grid& grid, Index k, std::byte* chunks) {
    const Rounding round(grid);
    std::byte* const chunk = chunks + k / kChunk * chunk_bytes(kCodes);
    for (int first = 0; first < kGroup; first += kQuadK) {
      Bits codes = {};
      for (int i = 0; i < kQuadK; ++i) codes |= to_bits(round(x[first + i]) - kLowest) << 8 * i;
      const Index quad = (k % kChunk + first) / kQuadK;
      add_to_plane<kTraits.low_bits>(chunk, quad, codes);
      if constexpr (kTraits.high_bits > 0) {
        add_to_plane<kTraits.high_bits>(chunk + kTraits.low_bits * kCacheLine, quad, codes >> kTraits.low_bits);
      }
    }
  }
};

template <class V, class T, Codes kCodes>
bool quantize(const std::byte* weight, Index k_size, std::byte* block) {
  using Floats = typename V::Floats;
  constexpr float kLargestHalf = 65504;
  for (int column = 0; column < kPanel; column += V::kLanes) {
    Floats x[kBlock];
    Floats misfits = {};
    for (Index k = 0; k < k_size; k += kSubvectorBytes / sizeof(T)) {
      V::for_each_column(as<T>(weight) + column * kBlock + k, kBlock, [&](int i, Floats values) CPU_OPS_INLINE_LAMBDA {
        x[k + i] = values;
        misfits = bit_cast<Floats>(bit_cast<typename V::Bits>(values) & 0x7fffffff) <= kLargestHalf ? misfits
                                                                                                    : V::broadcast(1);
      });
    }
    if (V::reduce_max(misfits) > 0) return false;
    Quantizer<V, kCodes>::quantize(x, k_size, block, column);
  }
  return true;
}

}  // namespace
}  // namespace cpu_ops::grouped
