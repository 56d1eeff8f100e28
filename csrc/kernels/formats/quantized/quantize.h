// Quantising a block of float weights to one of our own types. Each lane works on a row of the weight by itself.
//
// Mapping a group's extremes to the first and last code is rarely best. A slightly finer grid clips one weight and
// rounds all the others less, and some grids just happen to lie closer to the weights. So each group tries several
// grids, refits each to its codes by least squares, and keeps the one with the least error.
#pragma once

#include "kernels/formats/quantized/codes.h"
#include "kernels/formats/quantized/rotation.h"

namespace cpu_ops::quantized {
namespace {

template <class V, Codes kCodes, Scales kScales>
class Quantizer {
 public:
  using Floats = typename V::Floats;

  // `x` is a block of one vector of columns, from `column` on.
  static void quantize(const Floats* x, Index k_size, std::byte* record, BlockCodes& codes, int column) {
    const Index groups = ceil_div(k_size, kGroup);
    Grid grids[kBlock / kGroup] = {};
    if constexpr (kScales == Scales::kAffine) {
      grids[0].scale = choose_block_scale(x, k_size);
      V::store(as<BFloat16>(record) + column, grids[0].scale);
    } else if constexpr (kScales == Scales::kMultipliersAsScales) {
      choose_multipliers(x, groups, grids, record, column);
    } else {
      choose_two_levels(x, groups, grids, record, column);
    }
    for (Index k = 0; k < k_size; k += kGroup) store_codes(x, grids[k / kGroup], k, codes, column);
  }

 private:
  using Bits = typename V::Bits;
  static constexpr CodeTraits kTraits = traits_of(kCodes);
  static constexpr int kGroup = traits_of(kScales).group;

  // The range of the integer that a scale multiplies.
  static constexpr float kLowest = traits_of(kScales).has_offsets ? 0 : -kTraits.bias;
  static constexpr float kHighest = kLowest + 2 * kTraits.bias - 1;

  // The weights that a group can have are scale * integer + offset.
  struct Grid {
    Floats scale = {};
    Floats offset = {};
  };

  // The best grid so far.
  struct Best {
    Grid grid;
    Floats error = V::broadcast(kInfinity);

    CPU_OPS_INLINE void offer(const Grid& other, Floats its_error) {
      const auto is_better = its_error < error;
      grid = {is_better ? other.scale : grid.scale, is_better ? other.offset : grid.offset};
      error = is_better ? its_error : error;
    }
  };

  CPU_OPS_INLINE static Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
  CPU_OPS_INLINE static Floats rounded(Floats x) { return x + kIntegerRounder - kIntegerRounder; }
  CPU_OPS_INLINE static Floats clamped(Floats x, float low, float high) {
    return smaller(V::max(x, V::broadcast(low)), V::broadcast(high));
  }

  // It gives 0 for a divisor so small that the quotient might overflow.
  CPU_OPS_INLINE static Floats inverse_of(Floats x) { return V::max(x, -x) > 0x1p-100F ? 1 / x : Floats{}; }

  // The bfloat16 that is `steps` above the first one that is at least x, or zero if x is tiny.
  CPU_OPS_INLINE static Floats bfloat16_above(Floats x, int steps) {
    return x > 0x1p-99F ? bit_cast<Floats>((bit_cast<Bits>(x) + 0xffff + steps * 0x10000) & 0xffff0000) : Floats{};
  }

  CPU_OPS_INLINE static Bits to_bits(Floats integers) {
    return bit_cast<Bits>(__builtin_convertvector(integers, typename V::Ints));
  }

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

    CPU_OPS_INLINE Extremes(const Floats* x, Index count) : low(x[0]), high(x[0]) {
      for (Index i = 1; i < count; ++i) {
        low = smaller(low, x[i]);
        high = V::max(high, x[i]);
      }
    }
    [[nodiscard]] CPU_OPS_INLINE Floats magnitude() const { return V::max(high, -low); }
  };

  // ---- One scale for the block ----

  // Once they are rotated back, rounding errors are normally distributed, so a few are large. With 8 bits this takes
  // the scale with the least of both: the squared error, and the largest.
  static Floats choose_block_scale(const Floats* x, Index k_size) {
    const Floats tightest = Extremes(x, k_size).magnitude() / kHighest;
    if constexpr (kCodes == Codes::k12Bit) return bfloat16_above(tightest, 0);
    constexpr float kWeightOfLargest = 16;
    const Floats to_steps = inverse_of(tightest);  // Squares of steps cannot underflow.
    Best best;
    for (int steps = -2; steps < 6; ++steps) {
      const Grid grid = {bfloat16_above(tightest, steps)};
      const Rounding round(grid);
      Floats sum = {};
      Floats largest = {};
      for (Index k = 0; k < k_size; k += kRotationK) {
        Floats errors[kRotationK];
        for (int i = 0; i < kRotationK; ++i) errors[i] = (round(x[k + i]) * grid.scale - x[k + i]) * to_steps;
        hadamard_across(errors);
        for (const Floats error : errors) {
          sum = V::fma(error, error, sum);
          largest = V::max(largest, error * error);
        }
      }
      best.offer(grid, sum + kWeightOfLargest * largest);
    }
    return best.grid.scale;
  }

  // ---- Multipliers and addends ----

  // The block's scale `d` maps it to the bytes 0 to 255. This returns the best whole multiplier and addend for a group,
  // among those near its own range that keep multiplier * code + addend within a byte. The error is in bytes too.
  static Best fit_in_bytes(const Floats* x, Floats d) {
    constexpr float kSides[] = {-0.5F, 0.5F};
    constexpr float kPhases[] = {-0.4F, -0.2F, 0, 0.2F, 0.4F};
    constexpr int kLargestMultiplier = min(16, 255 / (2 * kTraits.bias - 1));
    const Floats to_bytes = inverse_of(d);
    Floats bytes[kGroup];
    for (int i = 0; i < kGroup; ++i) bytes[i] = V::fma(x[i], to_bytes, V::broadcast(128));
    const auto [low, high] = Extremes(bytes, kGroup);
    Best best;
    for (const float side : kSides) {
      const Floats multiplier = rounded(clamped((high - low) / (kHighest + 0.4F) + side, 1, kLargestMultiplier));
      const Floats largest_addend = 255 - kHighest * multiplier;
      for (const float phase : kPhases) {
        const Floats centered = (high + low) / 2 + (phase - kHighest / 2) * multiplier;
        const Floats guess = smaller(V::max(centered, Floats{}), largest_addend);
        const Rounding round({multiplier, guess});
        Floats sum = {};
        Floats squares = {};
        for (const Floats byte : bytes) {
          const Floats rest = V::fma(round(byte), -multiplier, byte - guess);
          sum += rest;
          squares = V::fma(rest, rest, squares);
        }
        // With these codes, the best addend is the mean of what they leave.
        const Floats addend = rounded(smaller(V::max(guess + sum / kGroup, Floats{}), largest_addend));
        const Floats moved = addend - guess;
        best.offer({multiplier, addend}, squares + moved * (moved * kGroup - 2 * sum));
      }
    }
    return best;
  }

  static void choose_multipliers(const Floats* x, Index groups, Grid* grids, std::byte* record, int column) {
    const Floats tightest = Extremes(x, groups * kGroup).magnitude() / 127;
    Best best = {{bfloat16_above(tightest, 0)}};
    // Multipliers of 5 bits are about 5, and so a fifth apart. Some scales in that range suit the groups much better.
    for (int i = 0; kCodes == Codes::k5Bit && i < 10; ++i) {
      const Floats d = bfloat16_above(tightest * (0.98F + 0.02F * static_cast<float>(i)), 0);
      const Floats ratio = d * inverse_of(tightest);
      Floats error = {};
      for (Index g = 0; g < groups; ++g) error += fit_in_bytes(x + g * kGroup, d).error;
      best.offer({d}, error * ratio * ratio);
    }
    const Floats d = best.grid.scale;
    V::store(as<BFloat16>(record) + column, d);
    Bits nibbles[kBlock / kGroup] = {};
    for (Index g = 0; g < groups; ++g) {
      const auto [multiplier, addend] = fit_in_bytes(x + g * kGroup, d).grid;
      grids[g] = {d * multiplier, d * (addend - 128)};
      nibbles[g] = to_bits(multiplier - 1);
      store_byte(record, 4 + g, column, to_bits(addend));
    }
    for (int i = 0; i < 4; ++i) store_byte(record, i, column, nibbles[2 * i] | nibbles[2 * i + 1] << 4);
  }

  // ---- A float16 for the block, times an int8 for each group ----

  // Keeps the integers that `grid` gives, and fits a scale to them. It offers that to `best`, with its squared error
  // less the sum of the squared weights, which all grids share.
  static void refit(const Floats* x, const Grid& grid, Best& best) {
    const Rounding round(grid);
    Floats sum_qq = {};
    Floats sum_qx = {};
    for (int i = 0; i < kGroup; ++i) {
      const Floats q = round(x[i]);
      sum_qq = V::fma(q, q, sum_qq);
      sum_qx = V::fma(q, x[i], sum_qx);
    }
    const Floats scale = sum_qx * inverse_of(sum_qq);
    best.offer({scale}, -scale * sum_qx);
  }

  static Floats squared_error(const Floats* x, const Grid& grid) {
    const Rounding round(grid);
    Floats sum = {};
    for (int i = 0; i < kGroup; ++i) {
      const Floats error = round(x[i]) * grid.scale - x[i];
      sum = V::fma(error, error, sum);
    }
    return sum;
  }

  static void choose_two_levels(const Floats* x, Index groups, Grid* grids, std::byte* record, int column) {
    Floats largest_scale = {};
    for (Index g = 0; g < groups; ++g) {
      // The integers reach one further below zero than above it, so the largest weight goes to the negative end.
      const auto [low, high] = Extremes(x + g * kGroup, kGroup);
      const Floats largest = high > -low ? high : low;
      Best best;
      for (int i = 0; i < 12; ++i)
        refit(x + g * kGroup, {largest / (kLowest - 0.6F + 0.3F * static_cast<float>(i))}, best);
      grids[g] = best.grid;
      largest_scale = V::max(largest_scale, V::max(best.grid.scale, -best.grid.scale));
    }
    // The denormals of float16 are 2^-24 apart. Half of that keeps a small unit from being rounded far down.
    V::store(as<Float16>(record) + column, largest_scale / 127 + 0x1p-25F);
    const Floats d = V::load(as<Float16>(record) + column);

    // Of the multiples on either side of a group's scale, this takes the one with the least error.
    for (Index g = 0; g < groups; ++g) {
      Best best;
      for (int side = -1; side <= 1; side += 2) {
        const Floats multiple =
            rounded(clamped(grids[g].scale * inverse_of(d) + 0.5F * static_cast<float>(side), -127, 127));
        best.offer({multiple}, squared_error(x + g * kGroup, {d * multiple}));
      }
      grids[g] = {d * best.grid.scale};
      store_byte(record, g, column, to_bits(best.grid.scale));
    }
  }

  // ---- Storing ----

  CPU_OPS_INLINE static void store_byte(std::byte* record, Index i, int column, Bits bytes) {
    V::store_low_bytes(record + (2 * traits_of(kScales).halves + i) * kPanel + column, bytes);
  }

  // Stores the codes of the group that starts at `first` of the block.
  static void store_codes(const Floats* x, const Grid& grid, Index first, BlockCodes& codes, int column) {
    const Rounding round(grid);
    for (Index k = first; k < first + kGroup; k += kQuadK) {
      Bits low = {};
      Bits high = {};
      for (int i = 0; i < kQuadK; ++i) {
        const Bits code = to_bits(round(x[k + i]) - kLowest);
        low |= (code & ((1 << kTraits.low_bits) - 1)) << 8 * i;
        high |= code >> kTraits.low_bits << 8 * i;
      }
      write(codes.planes[0][k / kQuadK] + column, low);
      write(codes.planes[1][k / kQuadK] + column, high);
    }
  }
};

template <class V, Codes kCodes, Scales kScales>
void quantize(const float* weight, Index k_size, std::byte* record, BlockCodes& codes) {
  for (int column = 0; column < kPanel; column += V::kLanes) {
    typename V::Floats x[kBlock];
    for (Index k = 0; k < kBlock; k += kSubvectorBytes / sizeof(float)) {
      V::for_each_column(weight + column * kBlock + k, kBlock,
                         [&](int i, typename V::Floats values) CPU_OPS_INLINE_LAMBDA { x[k + i] = values; });
    }
    Quantizer<V, kCodes, kScales>::quantize(x, k_size, record, codes, column);
  }
}

}  // namespace
}  // namespace cpu_ops::quantized
