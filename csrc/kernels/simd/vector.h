// The vector type that all kernels are written for.
//
// Vector<Self, lanes> is both the interface and a complete implementation of it, in the compiler's generic vectors. An
// ISA derives from it, and hides the functions for which it has better instructions. Arithmetic, comparisons and
// `mask ? a : b` need no functions, since generic vectors have those operators.
//
// An ISA must also define two constants that have no default:
//
//   kNeeds      the CPU features that it needs
//   kNrPanels   the shapes of its float microkernels (see gemm/accumulators.h)
#pragma once

#include "kernels/simd/shuffle.h"

namespace cpu_ops {
namespace {

// Vector::load(const T*) returns the stored values multiplied by this.
template <class T>
inline constexpr float kLoadFactor = std::is_same_v<T, Float8E4M3> ? 0x1p-8F : 1;

template <class Self, int kWidth>
struct Vector {
  static constexpr int kLanes = kWidth;
  static_assert(kPanel % kLanes == 0);

  using Floats = Lanes<float, kLanes>;
  using Ints = Lanes<std::int32_t, kLanes>;
  using Bits = Lanes<std::uint32_t, kLanes>;
  using Halves = Lanes<std::uint16_t, kLanes>;

  // ---- Arithmetic ----

  // This subtracts zero, because adding zero would turn -0 into +0.
  CPU_OPS_INLINE static Floats broadcast(float x) { return x - Floats{}; }

  // Returns a * b + c. It is rounded once if kHasFma is true, and twice otherwise.
  static constexpr bool kHasFma = false;
  CPU_OPS_INLINE static Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

  // If an operand is NaN, the result may be either operand.
  CPU_OPS_INLINE static Floats max(Floats a, Floats b) { return a > b ? a : b; }

  CPU_OPS_INLINE static float reduce_max(Floats x) {
    float result = x[0];
    for (int i = 1; i < kLanes; ++i) result = x[i] > result ? x[i] : result;
    return result;
  }

  // An ISA may add the lanes in any order, as long as it always uses the same one.
  CPU_OPS_INLINE static float reduce_sum(Floats x) {
    float result = x[0];
    for (int i = 1; i < kLanes; ++i) result += x[i];
    return result;
  }

  // ---- Loads. They are exact, and need no alignment. ----

  CPU_OPS_INLINE static Floats load(const float* from) { return read<Floats>(from); }
  CPU_OPS_INLINE static Floats load(const BFloat16* from) { return bit_cast<Floats>(Self::widen(from) << 16); }
  CPU_OPS_INLINE static Floats load(const Float16* from) { return Self::from_float16(Self::widen(from)); }

  // Both float8 types are shifted into a float16, since CPUs convert that in hardware, denormals included. E5M2 is
  // simply the high byte of a float16.
  CPU_OPS_INLINE static Floats load(const Float8E5M2* from) {
    return Self::from_float16(bit_cast<Bits>(Self::load_signed_bytes(from)) << 8);
  }

  // The exponent bias of E4M3 is 8 less than float16's, so the result is 2^-8 times the value: see kLoadFactor. A copy
  // of the sign lands on the top bit of the exponent, which must be set for NaN alone. NaN is the one code with all
  // other bits set, so adding one flips that bit for NaN alone.
  CPU_OPS_INLINE static Floats load(const Float8E4M3* from) {
    const Bits halves = bit_cast<Bits>(Self::load_signed_bytes(from)) << 7 & 0xffff;
    return Self::from_float16(halves ^ ((halves + 0x80) & 0x4000));
  }

  // The same in fewer instructions, for codes that hold no NaN.
  CPU_OPS_INLINE static Floats load_finite(const Float8E4M3* from) {
    return Self::from_float16(bit_cast<Bits>(Self::load_signed_bytes(from)) << 7 & 0xbfff);
  }

  // Loads kLanes bytes, and sign-extends each to a lane.
  CPU_OPS_INLINE static Ints load_signed_bytes(const void* from) {
    static_assert(sizeof(Bits) == kSubvectorBytes);
    const Bits bytes = read<std::uint32_t>(from) + Bits{};
    const Bits doubled = zip<1, false>(bytes, bytes);
    return bit_cast<Ints>(zip<2, false>(doubled, doubled)) >> 24;
  }

  // Loads kLanes 16-bit values, and zero-extends each to a lane.
  CPU_OPS_INLINE static Bits widen(const void* from) { return __builtin_convertvector(read<Halves>(from), Bits); }

  // Converts the float16 in the low half of each lane, and ignores the high half.
  CPU_OPS_INLINE static Floats from_float16(Bits half) {
    const Bits magnitude = half & 0x7fff;
    // Adding the bias twice gives infinity and NaN an exponent of all ones.
    const Bits normal = (magnitude << 13) + (magnitude >= 0x7c00 ? 2 * kRebias + Bits{} : kRebias + Bits{});
    const Floats denormal = __builtin_convertvector(bit_cast<Ints>(magnitude), Floats) * 0x1p-24F;
    return bit_cast<Floats>((magnitude < 0x400 ? bit_cast<Bits>(denormal) : normal) | (half & 0x8000) << 16);
  }

  // Says that two vectors come from neighbouring addresses, or go to them. Some ISAs move both in one instruction.
  template <class Value>
  CPU_OPS_INLINE static void pair_up(Value /*first*/, Value /*second*/) {}

  // Loads from[0] and from[1], at this very point of the code.
  CPU_OPS_INLINE static void load_pair(Floats* from, Floats& first, Floats& second) {
    first = from[0];
    second = from[1];
  }

  // ---- Stores. They round to nearest even, keep denormals, and store a NaN as a NaN. ----

  CPU_OPS_INLINE static void store(float* to, Floats x) { write(to, x); }

  // NaN is a case of its own, because rounding by addition would turn some NaNs into infinity or zero.
  CPU_OPS_INLINE static void store(BFloat16* to, Floats x) {
    const Bits bits = bit_cast<Bits>(x);
    Self::store_as_uint16(to, x != x ? 0x7fc0 + Bits{} : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
  }

  CPU_OPS_INLINE static void store(Float16* to, Floats x) {
    const Bits bits = bit_cast<Bits>(x);
    const Bits magnitude = bits & 0x7fffffff;
    const Bits normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Floats near 0.5 are 2^-24 apart, as float16's denormals are. So adding 0.5 rounds to a denormal, and leaves its
    // bits at the low end of the sum.
    const Bits denormal = bit_cast<Bits>(bit_cast<Floats>(magnitude) + 0.5F) - bit_cast<std::uint32_t>(0.5F);
    Bits half = magnitude < bit_cast<std::uint32_t>(0x1p-14F) ? denormal : normal;
    half = magnitude >= bit_cast<std::uint32_t>(0x1p16F) ? 0x7c00 + Bits{} : half;
    half = x != x ? 0x7e00 + Bits{} : half;
    Self::store_as_uint16(to, half | (bits >> 16 & 0x8000));
  }

  // Stores the low 16 bits of each lane. The high 16 must be zero.
  CPU_OPS_INLINE static void store_as_uint16(void* to, Bits x) { write(to, __builtin_convertvector(x, Halves)); }

  // Stores the low byte of each lane.
  CPU_OPS_INLINE static void store_low_bytes(void* to, Bits x) {
    write(to, __builtin_convertvector(x, Lanes<std::uint8_t, kLanes>));
  }

  // ---- Byte shuffles ----

  // Moves byte number `byte` of each lane to the top of that lane, and clears the other three.
  CPU_OPS_INLINE static Ints byte_to_top(Bits x, int byte) {
    return bit_cast<Ints>(byte == 0 ? x << 24 : x << (24 - 8 * byte) & 0xff000000);
  }

  // Replaces each byte of `indices`, which must be below 16, by that entry of a table of 16 bytes. Every subvector of
  // `table` must hold a copy of the table.
  CPU_OPS_INLINE static Bits look_up(Bits table, Bits indices) {
    using Bytes = Lanes<std::uint8_t, sizeof(Bits)>;
    Bytes picked = bit_cast<Bytes>(indices);
    for (unsigned i = 0; i < sizeof picked; ++i) picked[i] = bit_cast<Bytes>(table)[picked[i]];
    return bit_cast<Bits>(picked);
  }

  // ---- Transposes ----

  // Transposes 16 bytes of each of kPanel rows, in items of kItemBytes. row(n) returns the address of row n, and its
  // item k becomes item k * kPanel + n of `panel`.
  template <int kItemBytes, class Row>
  CPU_OPS_INLINE static void transpose(Row row, std::byte* panel) {
    constexpr int kSide = kSubvectorBytes / kItemBytes;
    CPU_OPS_UNROLL
    for (int n = 0; n < kPanel; n += kSide) {
      Subvector square[kSide];
      CPU_OPS_UNROLL
      for (int i = 0; i < kSide; ++i) square[i] = read<Subvector>(row(n + i));
      interleave<kItemBytes>(square);
      CPU_OPS_UNROLL
      for (int k = 0; k < kSide; ++k) write(panel + (k * kPanel + n) * kItemBytes, square[k]);
    }
  }

  // Loads subvector i of the result from first + i * stride.
  template <class T>
  CPU_OPS_INLINE static Bits load_subvectors(const T* first, Index /*stride*/) {
    static_assert(sizeof(Bits) == kSubvectorBytes);
    return read<Bits>(first);
  }

  // Transposes 16 bytes of each of kLanes rows in registers. Lane n of words[i] becomes 32-bit word i of row n.
  template <class T>
  CPU_OPS_INLINE static void load_transposed(const T* rows, Index stride, Bits (&words)[4]) {
    CPU_OPS_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = Self::load_subvectors(rows + i * stride, 4 * stride);
    interleave<4>(words);
  }

  // Does the same, and converts to float32. It calls use(k, column) for each k in rising order, where
  // column[n] = rows[n * stride + k].
  template <class T, class Use>
  CPU_OPS_INLINE static void for_each_column(const T* rows, Index stride, Use use) {
    Bits words[4];
    load_transposed(rows, stride, words);
    CPU_OPS_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        use(i, bit_cast<Floats>(words[i]));
      } else if constexpr (std::is_same_v<T, BFloat16>) {
        use(2 * i, bit_cast<Floats>(words[i] << 16));
        use(2 * i + 1, bit_cast<Floats>(words[i] & 0xffff0000));
      } else {
        use(2 * i, Self::from_float16(words[i]));
        use(2 * i + 1, Self::from_float16(words[i] >> 16));
      }
    }
  }

  // ---- The steps of a float microkernel ----
  //
  // These defaults multiply in float32, with FMA. An ISA that has bfloat16 instructions replaces them in a second
  // vector type, which is used only for bfloat16.

  // The element type of packed A. With float32, broadcasting an element is a plain load, with no conversion.
  using PackedA = float;

  // How many values of K one instruction multiplies and adds: GemmKernels::k_multiple. They are called a K step, and a
  // panel keeps them together, as [K / kKMultiple][kPanel][kKMultiple].
  static constexpr int kKMultiple = 1;

  // How many rows of C one instruction updates. It is above 1 only for matrix instructions.
  static constexpr int kRowMultiple = 1;

  // Whether linear layers interleave the rows of packed A, one K step at a time. See gemm/a_order.h.
  static constexpr bool kInterleavesA = false;

  // A float microkernel steps its Prefetcher once for each this many bytes of B. The default is what one step covers.
  // With more, a GEMM of few row blocks prefetches only the start of the next slice, and leaves the rest to the CPU.
  static constexpr int kBytesPerPrefetch = 2 * kCacheLine;

  // Whether a GEMM prefetches as one sequential stream or as two. Zen 3 reads memory faster with two.
  static constexpr int kPrefetchStreams = 2;

  // Up to this many rows of A, a B that is stored as [N, K] is transposed in registers, and not packed.
  static constexpr int kMaxTransposingRows = 2;

  // Stores softmax weights as packed A, for attention's second GEMM. Unlike store(), it may flush denormals to zero.
  CPU_OPS_INLINE static void store_a(float* to, Floats x) { write(to, x); }

  // Loads one K step of a row of A, in the form that accumulate() takes.
  CPU_OPS_INLINE static Floats load_a(const float* from) { return broadcast(*from); }

  // Loads one K step of columns [v * kLanes, (v + 1) * kLanes) of a panel. kAccumulators is how many registers the
  // calling microkernel uses for C, so that an ISA can tell how many are free.
  template <int kAccumulators, class T>
  CPU_OPS_INLINE static Floats load_b(const T* from, int v) {
    return Self::load(from + v * kLanes);
  }

  // If it saves instructions, load_b() may return a panel's columns in another order. This function then applies the
  // same permutation to one row of that panel's accumulators, after they are loaded and before they are stored. So the
  // permutation must be its own inverse.
  template <class T>
  CPU_OPS_INLINE static void permute_columns(Floats* /*panel*/) {}

  CPU_OPS_INLINE static Floats accumulate(Floats sum, Floats a, Floats b) { return Self::fma(a, b, sum); }

  // ---- The steps of a quantised microkernel ----
  //
  // Integer sums are int32, but have the type Floats, so that they can share the float microkernels' loads and stores.

  // MR, for an NR of one panel, unless the ISA has tiles of its own: see formats/quantized/tiles.h. It takes a register
  // for each accumulator, for each vector of a row of B, for a word of A, and perhaps for a product.
  static constexpr int kQuantizedMr = 2;

  // How much of K one call of the microkernel covers at most. More saves instructions, and takes more of L1.
  static constexpr Index kDecodedK = 256;

  // How often a GEMM of one row steps its prefetcher after decoding a panel's factors.
  static constexpr Index kDecodePrefetchSteps = 0;

  // Whether it has shifts of single bytes.
  static constexpr bool kShiftsBytes = false;

  // Whether the microkernels use dot_bytes(). If not, the ISA must define the int16 functions of X86Vector.
  static constexpr bool kHasByteDot = true;

  // Most dot product instructions multiply signed bytes by unsigned ones, and the weight is the unsigned side.
  static constexpr bool kDotsSignedBytes = false;

  // Converts int32 lanes to float32, and divides them by 2^kFractionBits.
  template <int kFractionBits>
  CPU_OPS_INLINE static Floats from_fixed_point(Bits x) {
    return __builtin_convertvector(bit_cast<Ints>(x), Floats) * (1.0F / (1 << kFractionBits));
  }

  // Adds to each lane of `sum` the dot product of that lane's four bytes in `a` and in `b`. Those of `a` are signed.
  CPU_OPS_INLINE static Floats dot_bytes(Floats sum, Bits a, Bits b) {
    using Shorts = Lanes<std::int16_t, 2 * kLanes>;
    static_assert(128 * 255 <= INT16_MAX);
    const Shorts even = (bit_cast<Shorts>(a << 8) >> 8) * bit_cast<Shorts>(b & 0x00ff00ff);
    const Shorts odd = (bit_cast<Shorts>(a) >> 8) * bit_cast<Shorts>(b >> 8 & 0x00ff00ff);
    const auto add_halves = [](Shorts x) {
      return (bit_cast<Ints>(bit_cast<Bits>(x) << 16) >> 16) + (bit_cast<Ints>(x) >> 16);
    };
    return bit_cast<Floats>(bit_cast<Bits>(sum) + bit_cast<Bits>(add_halves(even) + add_halves(odd)));
  }

  // The same for two signed int16. `b` has been through order_int16_pairs().
  CPU_OPS_INLINE static Floats dot_int16(Floats sum, Bits a, Bits b) {
    const auto high = [](Bits x) { return bit_cast<Bits>(bit_cast<Ints>(x) >> 16); };
    return bit_cast<Floats>(bit_cast<Bits>(sum) + high(a) * high(b) + high(a << 16) * high(b << 16));
  }
  CPU_OPS_INLINE static Bits order_int16_pairs(Bits b) { return b; }

 private:
  // The difference between the exponent biases of float32 and float16, placed in a float32's exponent field.
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;
};

// An ISA whose K step is a pair of bfloat16 may define load_pairs(row, stride). It returns what load_b() would, from
// two rows of a B that is stored as [K, N]. Its GEMMs can then read B in place, as those of FMA can.
template <class V>
concept LoadsPairs = requires(const BFloat16* row) { V::load_pairs(row, Index{}); };

template <class V>
concept ReadsBInPlace = V::kKMultiple == 1 || LoadsPairs<V>;

// Loads min(count, kLanes) elements, and fills the other lanes with zeros. It reads nothing past those elements.
template <class V, class T>
CPU_OPS_INLINE typename V::Floats load_some(const T* from, Index count) {
  if (count >= V::kLanes) [[likely]]
    return V::load(from);
  T lanes[V::kLanes] = {};
  copy(lanes, from, count);
  return V::load(lanes);
}

// Stores the first min(count, kLanes) lanes.
template <class V, class T>
CPU_OPS_INLINE void store_some(T* to, typename V::Floats x, Index count) {
  if (count >= V::kLanes) [[likely]]
    return V::store(to, x);
  T lanes[V::kLanes];
  V::store(lanes, x);
  copy(to, lanes, count);
}

// Returns the vector {0, 1, 2, ...}.
template <class V>
CPU_OPS_INLINE typename V::Ints lane_numbers() {
  static constexpr std::int32_t kNumbers[kPanel] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<typename V::Ints>(kNumbers);
}

}  // namespace
}  // namespace cpu_ops
