// The vector type that kernels are written over.
//
// Vector<Self, lanes> is the whole interface, and a working implementation in the compiler's generic vectors. An
// ISA derives from it and replaces the operations for which it has better instructions. Arithmetic, comparisons and
// `mask ? a : b` are the operators of the generic vectors themselves. kernels/gemm/accumulators.h has what an ISA adds
// for its tiles.
#pragma once

#include "kernels/simd/lanes.h"

namespace cpu_ops {
namespace {

// What a load of T multiplies by.
template <class T>
inline constexpr float kLoadGain = std::is_same_v<T, Float8E4M3> ? 0x1p-8F : 1;

template <class Self, int kWidth>
struct Vector {
  static constexpr int kLanes = kWidth;
  static_assert(kPanel % kLanes == 0);

  using Floats = Lanes<float, kLanes>;
  using Ints = Lanes<std::int32_t, kLanes>;
  using Bits = Lanes<std::uint32_t, kLanes>;
  using Halves = Lanes<std::uint16_t, kLanes>;

  // Arithmetic.

  CPU_OPS_INLINE static Floats broadcast(float x) { return x - Floats{}; }

  // a * b + c, rounded once if kFused and twice if not.
  static constexpr bool kFused = false;
  CPU_OPS_INLINE static Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

  // Either operand, if one is NaN.
  CPU_OPS_INLINE static Floats max(Floats a, Floats b) { return a > b ? a : b; }

  CPU_OPS_INLINE static float reduce_max(Floats x) {
    float result = x[0];
    for (int i = 1; i < kLanes; ++i) result = x[i] > result ? x[i] : result;
    return result;
  }

  // In any order, but always the same.
  CPU_OPS_INLINE static float reduce_sum(Floats x) {
    float result = x[0];
    for (int i = 1; i < kLanes; ++i) result += x[i];
    return result;
  }

  // Loads are exact, and need no alignment.

  CPU_OPS_INLINE static Floats load(const float* from) { return read<Floats>(from); }
  CPU_OPS_INLINE static Floats load(const BFloat16* from) { return bit_cast<Floats>(Self::widen(from) << 16); }
  CPU_OPS_INLINE static Floats load(const Float16* from) { return Self::from_float16(Self::widen(from)); }

  // Both float8 go through float16, whose conversion is in hardware, denormals and all. For E4M3 that leaves the gain
  // in, and reads its NaN as 480.
  CPU_OPS_INLINE static Floats load(const Float8E5M2* from) {
    return Self::from_float16(bit_cast<Bits>(Self::widen_bytes(from)) << 8);
  }
  CPU_OPS_INLINE static Floats load(const Float8E4M3* from) {
    return Self::from_float16(bit_cast<Bits>(Self::widen_bytes(from)) << 7 & 0xbfff);
  }

  // Signed bytes, each into a lane.
  CPU_OPS_INLINE static Ints widen_bytes(const void* from) {
    static_assert(sizeof(Bits) == kLineBytes);
    const Bits bytes = read<std::uint32_t>(from) + Bits{};
    const Bits doubled = zip<1, false>(bytes, bytes);
    return bit_cast<Ints>(zip<2, false>(doubled, doubled)) >> 24;
  }

  // 16-bit values, each into the low half of a lane.
  CPU_OPS_INLINE static Bits widen(const void* from) { return __builtin_convertvector(read<Halves>(from), Bits); }

  // Ignores the high half of each lane.
  CPU_OPS_INLINE static Floats from_float16(Bits half) {
    const Bits magnitude = half & 0x7fff;
    const Bits normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias + Bits{} : kRebias + Bits{});
    const Floats denormal = __builtin_convertvector(bit_cast<Ints>(magnitude), Floats) * 0x1p-24F;
    return bit_cast<Floats>((magnitude < 0x400 ? bit_cast<Bits>(denormal) : normal) | (half & 0x8000) << 16);
  }

  // Stores round to nearest even, keep denormals, and keep a NaN a NaN.

  CPU_OPS_INLINE static void store(float* to, Floats x) { write(to, x); }

  // The carry alone would turn some NaNs into infinity or zero.
  CPU_OPS_INLINE static void store(BFloat16* to, Floats x) {
    const Bits bits = bit_cast<Bits>(x);
    Self::narrow(to, x != x ? 0x7fc0 + Bits{} : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }

  CPU_OPS_INLINE static void store(Float16* to, Floats x) {
    const Bits bits = bit_cast<Bits>(x);
    const Bits magnitude = bits & 0x7fffffff;
    const Bits normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // The last place of 0.5 is float16's smallest step, so the addition does the rounding.
    const Bits denormal = bit_cast<Bits>(bit_cast<Floats>(magnitude) + 0.5F) - bit_cast<std::uint32_t>(0.5F);
    Bits half = magnitude < bit_cast<std::uint32_t>(0x1p-14F) ? denormal : normal;
    half = magnitude >= bit_cast<std::uint32_t>(0x1p16F) ? 0x7c00 + Bits{} : half;
    half = x != x ? 0x7e00 + Bits{} : half;
    Self::narrow(to, half | (bits >> 16 & 0x8000));
  }

  // Takes lanes whose high halves are zero.
  CPU_OPS_INLINE static void narrow(void* to, Bits x) { write(to, __builtin_convertvector(x, Halves)); }

  // The low byte of each lane.
  CPU_OPS_INLINE static void narrow_bytes(void* to, Bits x) {
    write(to, __builtin_convertvector(x, Lanes<std::uint8_t, kLanes>));
  }

  // One byte of each lane, moved to its top, over zeros.
  CPU_OPS_INLINE static Ints byte_to_top(Bits x, int byte) {
    return bit_cast<Ints>(byte == 0 ? x << 24 : x << (24 - 8 * byte) & 0xff000000);
  }

  // Each byte of `indices`, which is below 16, picks a byte of `table`, whose lines are all the same.
  CPU_OPS_INLINE static Bits look_up(Bits table, Bits indices) {
    using Bytes = Lanes<std::uint8_t, sizeof(Bits)>;
    Bytes picked = bit_cast<Bytes>(indices);
    for (unsigned i = 0; i < sizeof picked; ++i) picked[i] = bit_cast<Bytes>(table)[picked[i]];
    return bit_cast<Bits>(picked);
  }

  // Transposes.

  // Takes a line from each of kPanel rows. Unit k of row(n) becomes unit k * kPanel + n of `panel`.
  template <int kUnit, class Row>
  CPU_OPS_INLINE static void transpose(Row row, std::byte* panel) {
    constexpr int kSide = kLineBytes / kUnit;
    CPU_OPS_UNROLL
    for (int n = 0; n < kPanel; n += kSide) {
      Line lines[kSide];
      CPU_OPS_UNROLL
      for (int i = 0; i < kSide; ++i) lines[i] = read<Line>(row(n + i));
      riffle<kUnit>(lines);
      CPU_OPS_UNROLL
      for (int k = 0; k < kSide; ++k) write(panel + (k * kPanel + n) * kUnit, lines[k]);
    }
  }

  // As many lines as a vector holds, `stride` elements apart.
  template <class T>
  CPU_OPS_INLINE static Bits load_lines(const T* first, Index /*stride*/) {
    static_assert(sizeof(Bits) == kLineBytes);
    return read<Bits>(first);
  }

  // Takes a line from each of kLanes rows, and calls use(k, column) in order, where column[n] = rows[n * stride + k].
  template <class T, class Use>
  CPU_OPS_INLINE static void for_each_column(const T* rows, Index stride, Use use) {
    Bits lines[4];
    CPU_OPS_UNROLL
    for (int i = 0; i < 4; ++i) lines[i] = Self::load_lines(rows + i * stride, 4 * stride);
    riffle<4>(lines);
    CPU_OPS_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        use(i, bit_cast<Floats>(lines[i]));
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        use(2 * i, bit_cast<Floats>(lines[i] << 16));
        use(2 * i + 1, bit_cast<Floats>(lines[i] & 0xffff0000));
      } else {
        use(2 * i, Self::from_float16(lines[i]));
        use(2 * i + 1, Self::from_float16(lines[i] >> 16));
      }
    }
  }

  // Products. These defaults are for FMA on float32. An ISA with dot instructions has a second type for bfloat16.

  // The element of the left operand. With float32, a broadcast is a plain load.
  using Left = float;

  // The depths that one instruction multiplies and adds. A panel keeps them together: [depth / kPack][kPanel][kPack].
  static constexpr int kPack = 1;

  // The rows that one instruction covers.
  static constexpr int kRowStep = 1;

  // Zen 3's memory serves two streams faster than one.
  static constexpr int kPrefetchStreams = 2;

  // Rounds softmax weights. It may flush denormals.
  CPU_OPS_INLINE static void store_left(float* to, Floats x) { write(to, x); }

  CPU_OPS_INLINE static Floats load_left(const float* from) { return broadcast(*from); }

  // Vector v of a panel's columns at kPack depths, for a tile that has kSums vectors of sums.
  template <int kSums, class T>
  CPU_OPS_INLINE static Floats load_right(const T* from, int v) {
    return Self::load(from + v * kLanes);
  }

  // load_right may leave a panel's columns in any order that is its own inverse. This puts a row of its sums in it.
  template <class T>
  CPU_OPS_INLINE static void reorder(Floats* /*panel*/) {}

  CPU_OPS_INLINE static Floats accumulate(Floats sum, Floats left, Floats right) { return Self::fma(left, right, sum); }

  // Products of integers. kernels/formats/quantized/int8_accumulators.h says why the sums are Floats.

  // What is added to an 8-bit code to make it what dot_bytes takes.
  static constexpr int kInt8Offset = 128;

  // If not, the ISA has dot_pairs and the three functions on shorts that Avx2 has.
  static constexpr bool kDotsBytes = true;

  CPU_OPS_INLINE static Bits load_word(const void* from) { return read<std::uint32_t>(from) + Bits{}; }

  // Adds to each lane the four products of its signed bytes of `left` and its codes of kBits.
  template <int kBits>
  CPU_OPS_INLINE static Floats dot_bytes(Floats sum, Bits left, Bits right) {
    using Shorts = Lanes<std::int16_t, 2 * kLanes>;
    static_assert(128 * 255 <= INT16_MAX);
    const Shorts even = (bit_cast<Shorts>(left << 8) >> 8) * bit_cast<Shorts>(right & 0x00ff00ff);
    const Shorts odd = (bit_cast<Shorts>(left) >> 8) * bit_cast<Shorts>(right >> 8 & 0x00ff00ff);
    const auto add_halves = [](Shorts x) {
      return (bit_cast<Ints>(bit_cast<Bits>(x) << 16) >> 16) + (bit_cast<Ints>(x) >> 16);
    };
    return bit_cast<Floats>(bit_cast<Bits>(sum) + bit_cast<Bits>(add_halves(even) + add_halves(odd)));
  }

 private:
  // The gap between the exponent biases of float32 and float16.
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;
};

// Loads min(count, kLanes) elements, and zeros after them.
template <class V, class T>
CPU_OPS_INLINE typename V::Floats load_some(const T* from, Index count) {
  if (count >= V::kLanes) [[likely]]
    return V::load(from);
  T lanes[V::kLanes] = {};
  copy(lanes, from, count);
  return V::load(lanes);
}

// Stores min(count, kLanes) elements.
template <class V, class T>
CPU_OPS_INLINE void store_some(T* to, typename V::Floats x, Index count) {
  if (count >= V::kLanes) [[likely]]
    return V::store(to, x);
  T lanes[V::kLanes];
  V::store(lanes, x);
  copy(to, lanes, count);
}

// 0, 1, 2, ...
template <class V>
CPU_OPS_INLINE typename V::Ints lane_numbers() {
  static constexpr std::int32_t kNumbers[kPanel] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<typename V::Ints>(kNumbers);
}

}  // namespace
}  // namespace cpu_ops
