// Packing A for a family of tiles, and rounding it to integers if they take those.
//
// Each row block is stored with its rows interleaved, so a microkernel reads one stream of words and one of terms.
#pragma once

#include "kernels/formats/quantized/rotation.h"
#include "kernels/formats/quantized/winograd.h"
#include "kernels/rowwise/norm.h"

namespace cpu_ops::quantized {
namespace {

template <class Tiles>
using RowBlocksFor = RowBlocks<Tiles::kMaxRows, Tiles::kRowMultiple>;

template <class V, class T>
Range find_range(const std::byte* row, const Norm& norm, Index k_size) {
  typename V::Floats high = {};
  typename V::Floats negated_low = {};   // Negated, because the vector type has max() but no min().
  typename V::Floats nan_or_zeros = {};  // Infinity and NaN give NaN when they are multiplied by zero.
  const auto include = [&](typename V::Floats x) CPU_OPS_INLINE_LAMBDA {
    high = V::max(high, x);
    negated_low = V::max(negated_low, -x);
    nan_or_zeros = V::fma(x, typename V::Floats{}, nan_or_zeros);
  };
  Index k = 0;
  for (; !norm.moments && k + kChunk <= k_size; k += kChunk) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kChunk; i += V::kLanes) include(V::load(as<T>(row) + k + i));
  }
  for (; k < k_size; k += V::kLanes) {
    include(norm.moments ? NormalizedRow<V, T>(as<T>(row), norm, 0)(k, k_size - k)
                         : load_some<V>(as<T>(row) + k, k_size - k));
  }
  const float nan_or_zero = V::reduce_sum(nan_or_zeros);
  return {nan_or_zero - V::reduce_max(negated_low), nan_or_zero + V::reduce_max(high)};
}

// Folds the halves of `x` onto each other with combine(low, high), until one subvector is left.
template <class Value, class Combine>
CPU_OPS_INLINE auto reduce_to_subvector(Value x, Combine combine) {
  if constexpr (sizeof x == kSubvectorBytes) {
    return x;
  } else {
    return [&]<int... kAt>(std::integer_sequence<int, kAt...> /*half*/) CPU_OPS_INLINE_LAMBDA {
      return reduce_to_subvector(
          combine(__builtin_shufflevector(x, x, kAt...), __builtin_shufflevector(x, x, (sizeof...(kAt) + kAt)...)),
          combine);
    }(std::make_integer_sequence<int, sizeof x / 8>());
  }
}

template <class Value, class Combine>
CPU_OPS_INLINE auto reduce_lanes(Value x, Combine combine) {
  auto four = reduce_to_subvector(x, combine);
  four = combine(four, shuffle<2, 3, 0, 1>(four, four));
  return combine(four, shuffle<1, 0, 3, 2>(four, four))[0];
}

// What a family's packing has to know of the weight's codes.
struct CodeLimits {
  int bias;
  int a_limit;
  float factor;
};

struct OwnScale {
  float scale;
  float inverse;
};

// Writes one row of packed A, span by span.
template <class Tiles>
class RowPacker {
 public:
  using Dot = typename Tiles::Dot;
  using V = typename Dot::V;

  CPU_OPS_INLINE RowPacker(const PackedA& a, Index row, const CodeLimits& codes) : a_(a), codes_(codes) {
    const RowBlocksFor<Tiles> blocks(a.m);
    const Index block = blocks.block_of(row);
    const Index first_row = blocks.first_row(block);
    mr_ = blocks.rows(block);
    words_ = as<std::uint32_t>(a.values.data) + first_row * a.values.stride / Dot::kStepK +
             (row - first_row) * Tiles::kAWords;
    terms_ = a.terms.data + first_row * a.terms.stride + (row - first_row);
  }

  // The put functions take one span, which is a whole number of chunks, or else one chunk that holds two spans.

  CPU_OPS_INLINE void put_floats(const float* x, Index size) {
    Floats sums[2] = {};
    for (const float* const end = x + size; x < end; x += kChunk) {
      Element values[kChunk];
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        V::store(values + v * V::kLanes, in_order_of_words(V::load(x + v * V::kLanes)));
        sums[2 * v / kVectors] += V::load(values + v * V::kLanes);  // Storing may have rounded them.
      }
      put_words(values);
    }
    for_each_span(sums, [&](Floats sum) CPU_OPS_INLINE_LAMBDA {
      terms_[kAScale * mr_] = 1 / codes_.factor;
      if (a_.has_sums) terms_[kASum * mr_] = V::reduce_sum(sum);
    });
  }

  CPU_OPS_INLINE void put_with_row_scale(const float* x, Index size, float scale, std::int32_t zero_point) {
    const Floats low = V::broadcast(static_cast<float>(-128 - zero_point));
    const Floats high = V::broadcast(static_cast<float>(127 - zero_point));
    put_integers(x, size, 1, [&](Floats values) CPU_OPS_INLINE_LAMBDA {
      values /= scale;
      values = values < high ? values : high;  // This also replaces a NaN by `high`.
      return rounded(V::max(values, low)) + zero_point;
    });
  }

  CPU_OPS_INLINE void put_with_scale(const float* x, Index size, OwnScale own) {
    put_integers(x, size, own.scale,
                 [&](Floats values) CPU_OPS_INLINE_LAMBDA { return rounded(values * own.inverse); });
  }

  // Values that are not all finite get the scale NaN, which makes their row's outputs NaN.
  CPU_OPS_INLINE OwnScale choose_scale(const float* x, Index size) const {
    // Magnitudes are compared as integers, among which infinity and NaN are the largest.
    const auto larger = [](auto a, auto b) CPU_OPS_INLINE_LAMBDA { return a > b ? a : b; };
    Ints magnitudes = {};
    for_each_vector(x, size, [&](Floats values) CPU_OPS_INLINE_LAMBDA {
      magnitudes = larger(magnitudes, bit_cast<Ints>(values) & 0x7fffffff);
    });
    const auto largest = bit_cast<float>(reduce_lanes(magnitudes, larger));
    auto limit = static_cast<float>(codes_.a_limit);
    if (Dot::kStepK == 2 && limit > 127 && largest > kSmallest) limit = min_of(limit, safe_limit(x, size, largest));
    return {.scale = largest / limit + largest * 0, .inverse = largest > kSmallest ? limit / largest : 0};
  }

 private:
  using Element = typename Dot::Element;
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;
  using Bits = typename V::Bits;
  static constexpr int kVectors = kChunk / V::kLanes;

  // Below this, the inverse of a scale might overflow, and the values count as zeros.
  static constexpr float kSmallest = 0x1p-110F;

  static constexpr float min_of(float a, float b) { return a < b ? a : b; }

  template <class Value>
  CPU_OPS_INLINE static Value in_order_of_words(Value x) {
    return Dot::kStepK == 2 ? swap_middle_lanes(x) : x;
  }

  CPU_OPS_INLINE static Bits rounded(Floats x) {
    return bit_cast<Bits>(x + kIntegerRounder) - bit_cast<std::uint32_t>(kIntegerRounder);
  }

  template <class Use>
  CPU_OPS_INLINE static void for_each_vector(const float* x, Index size, Use use) {
    for (const float* const end = x + size; x < end; x += kChunk) {
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) use(V::load(x + v * V::kLanes));
    }
  }

  // The codes of a block of 12-bit weights have a norm of at most 2^15. So if those of A have one below 2^16, no int32
  // sum can overflow. This returns the integer that `largest` may then become. Rounding adds at most 8 to the norm.
  CPU_OPS_INLINE static float safe_limit(const float* x, Index size, float largest) {
    constexpr float kLargestNorm = 65500;
    const float inverse = 1 / largest;
    Floats squares = {};
    for_each_vector(x, size, [&](Floats values) CPU_OPS_INLINE_LAMBDA {
      squares = V::fma(values * inverse, values * inverse, squares);
    });
    return kLargestNorm / __builtin_sqrtf(V::reduce_sum(squares));
  }

  CPU_OPS_INLINE void put_words(const Element (&values)[kChunk]) {
    CPU_OPS_UNROLL
    for (int k = 0; k < kChunk; k += Tiles::kAWords * Dot::kStepK, words_ += mr_ * Tiles::kAWords) {
      __builtin_memcpy(words_, values + k, Tiles::kAWords * sizeof *words_);
    }
  }

  // Takes a sum for each half of the chunks, and calls put(sum) with `terms_` at each span's terms.
  template <class Sum, class Put>
  CPU_OPS_INLINE void for_each_span(const Sum (&halves)[2], Put put) {
    const bool has_two = a_.span < kChunk;
    put(has_two ? halves[0] : halves[0] + halves[1]);
    terms_ += kTermKinds * mr_;
    if (!has_two) return;
    put(halves[1]);
    terms_ += kTermKinds * mr_;
  }

  template <class Round>
  CPU_OPS_INLINE void put_integers(const float* x, Index size, float scale, Round round) {
    Bits sums[2] = {};
    Bits excess = {};
    for (const float* const end = x + size; x < end; x += kChunk) {
      Bits codes[kVectors];
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        codes[v] = round(V::load(x + v * V::kLanes));
        sums[2 * v / kVectors] += codes[v];
        codes[v] = in_order_of_words(codes[v]);
      }
      if constexpr (Tiles::kWinogradPairs > 0) excess += Winograd<Tiles>::excess_of_a(codes[0], codes[1], codes_.bias);
      Element values[kChunk];
      narrow(codes, values);
      put_words(values);
    }
    const auto plus = [](auto a, auto b) CPU_OPS_INLINE_LAMBDA { return a + b; };
    for_each_span(sums, [&](Bits sum) CPU_OPS_INLINE_LAMBDA {
      terms_[kAScale * mr_] = scale;
      if (a_.has_sums) terms_[kASum * mr_] = static_cast<float>(bit_cast<int>(reduce_lanes(sum, plus))) * scale;
      if constexpr (Dot::kSumsInInt16) {
        const Subvector by_byte = reduce_to_subvector(sum, plus) * -codes_.bias;
        write(terms_ + kRowStart * mr_, ((by_byte[0] + by_byte[1]) & 0xffff) | (by_byte[2] + by_byte[3]) << 16);
      } else if constexpr (Tiles::kWinogradPairs > 0) {
        write(terms_ + kRowStart * mr_, -reduce_lanes(excess, plus));
      } else if constexpr (Dot::kHasBias) {
        write(terms_ + kRowStart * mr_, reduce_lanes(sum, plus) * -codes_.bias);
      }
    });
  }

  CPU_OPS_INLINE static void narrow(const Bits (&codes)[kVectors], Element (&to)[kChunk]) {
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if constexpr (sizeof(Element) == 2) {
        V::store_as_uint16(to + v * V::kLanes, codes[v] & 0xffff);
      } else if constexpr (V::kLanes > 4) {
        V::store_low_bytes(to + v * V::kLanes, codes[v]);
      } else if (v % 4 == 0) {  // Four of these narrow vectors make one store.
        write(to + v * V::kLanes,
              low_halves<2>(low_halves<4>(codes[v], codes[v + 1]), low_halves<4>(codes[v + 2], codes[v + 3])));
      }
    }
  }

  const PackedA& a_;
  const CodeLimits& codes_;
  Index mr_;
  std::uint32_t* words_;
  float* terms_;
};

using LoadRow = void (*)(const PackA&, Index row, Index k, Index k_size, float* out);

template <class V, class T>
void load_row_of_x(const PackA& task, Index row, Index k, Index k_size, float* out) {
  const T* const x = as<T>(task.x.data) + row * task.x.stride;
  if (!task.norm.moments) return load_row<V, T>(reinterpret_cast<const std::byte*>(x + k), k_size, task.rotates, out);
  const NormalizedRow<V, T> normalized(x, task.norm, row);
  load_row_with<V>([=](Index at, Index count) CPU_OPS_INLINE_LAMBDA { return normalized(k + at, count); }, k_size,
                   task.rotates, out);
}

// A row passes through a buffer of floats, so that this is compiled once for all dtypes.
template <class Tiles>
void pack_rows(const PackA& arguments, const CodeLimits codes, LoadRow load_row) {
  constexpr Index kBufferK = max(1024, Tiles::Dot::V::kDecodedK);
  const PackA task = arguments;  // Without this copy, the compiler would assume that each store might change it.
  const Index padded_k = round_up(task.k, task.rotates ? kRotationK : kChunk);
  // Where no terms are read, spans do not matter here.
  const bool has_terms = !task.a.has_row_scales || task.a.has_sums || Tiles::Dot::kHasBias;
  const Index step = has_terms ? max(task.a.span, kChunk) : kBufferK;
  const RowBlocksFor<Tiles> blocks(task.a.m);
  const auto first_row_of = [&](Index part) { return blocks.first_row(blocks.count() * part / task.part.count); };
  for (Index r = first_row_of(task.part.index), end_row = first_row_of(task.part.index + 1); r < end_row; ++r) {
    RowPacker<Tiles> packer(task.a, r, codes);
    for (Index first = 0; first < task.k; first += kBufferK) {
      alignas(kCacheLine) float buffer[kBufferK];
      load_row(task, r, first, min(kBufferK, task.k - first), buffer);
      const auto for_each_step = [&, end = min(kBufferK, padded_k - first)](auto use) CPU_OPS_INLINE_LAMBDA {
        for (Index k = 0, i = 0; k < end; k += step, ++i) use(buffer + k, min(step, end - k), i);
      };
      if constexpr (!Tiles::Dot::kIsInteger) {
        for_each_step([&](const float* x, Index size, Index) CPU_OPS_INLINE_LAMBDA { packer.put_floats(x, size); });
      } else if (task.a.has_row_scales) {
        for_each_step([&](const float* x, Index size, Index) CPU_OPS_INLINE_LAMBDA {
          packer.put_with_row_scale(x, size, task.scales[r], task.zero_points[r]);
        });
      } else {
        // Each of these loops is a long chain of dependent instructions. Apart, the CPU can overlap more of their
        // steps.
        OwnScale scales[kBufferK / kChunk];
        for_each_step([&](const float* x, Index size, Index i)
                          CPU_OPS_INLINE_LAMBDA { scales[i] = packer.choose_scale(x, size); });
        for_each_step([&](const float* x, Index size, Index i)
                          CPU_OPS_INLINE_LAMBDA { packer.put_with_scale(x, size, scales[i]); });
      }
    }
  }
}

}  // namespace
}  // namespace cpu_ops::quantized
