// Int8 inputs times integer weights, and the rounding of those inputs.
//
// With x and w as stored, and a and z their zero points, a group's sum of (x - a)(w - z) is
// sum(x w) - z sum(x) - a sum(w - z). The terms may wrap round in int32. The result does not: see
// core/quantized_weight.cpp.
#pragma once

#include "kernels/formats/quantized/groups.h"
#include "kernels/formats/quantized/int8_accumulators.h"

namespace cpu_ops::quantized {
namespace {

template <class V, Code kCode>
struct IntegerTiles {
  static constexpr int kBits = kCode == Code::kInt4 ? 4 : 8;
  static constexpr int kRows = sizeof V::kIntegerPanels / sizeof V::kIntegerPanels[0];
  static constexpr int kRowStep = V::kRowStep;
  static constexpr int panels(Index rows) { return V::kIntegerPanels[rows - 1]; }
  using Left = typename IntegerSumsOf<V, kBits, 1, 1>::Left;

  template <int kHeight, int kPanels>
  [[gnu::noinline]] static void run(const QuantizedGemm& product, Index row, Index panel, Prefetcher& ahead) {
    constexpr Index kColumns = kPanels * kPanel;
    const Layout& layout = *product.layout;
    const Index stride = product.c.stride;
    const Index corner = row * stride + panel * kPanel;
    const Rows<float> partial = {product.partial + corner, stride};
    const Index left_stride = product.a.stride * kBytes<Left>;
    const std::byte* const left = product.a.data + row * left_stride;
    const std::byte* const right = product.b + panel * layout.panel_bytes + layout.codes_at;

    for_each_piece(product, layout.k, [&](const Piece& piece) CPU_OPS_INLINE_LAMBDA {
      const Rows<const std::byte> x = {left + (piece.begin - product.k_begin) * kBytes<Left>, left_stride};
      const Rows<const std::byte> codes = {right + piece.begin * kDepthBytes<kCode>, layout.panel_bytes};
      if (!kIsInline || piece.goes_on || !piece.is_last || product.a_zero_points) {
        add_piece<kHeight, kPanels>(x, codes, piece, partial, ahead);
        return settle(product, piece, row, kHeight, panel * kPanel, kColumns);
      }
      // The same for a whole group, which for 4-bit codes is short, with no calls and no loops but the tile's.
      IntegerSumsOf<V, kBits, kHeight, kPanels> tile;
      tile.load(nullptr, 0, false);
      add_rounds(tile, x, codes, piece.size(), ahead);
      float sums[kHeight][kColumns];
      tile.store(sums[0], kColumns);
      Bits totals[kHeight];
      CPU_OPS_UNROLL
      for (int r = 0; r < kHeight; ++r) totals[r] = total_of(product, piece, row + r);
      float* const out = product.c.data + corner;
      CPU_OPS_UNROLL
      for (int n = 0; n < kColumns; n += V::kLanes) {
        const Columns<V> columns(layout, piece, panel + n / kPanel, n % kPanel);
        const auto zeros = bit_cast<Bits>(columns.zeros());
        const auto scales = columns.scales();
        CPU_OPS_UNROLL
        for (int r = 0; r < kHeight; ++r)
          fold<V>(out + r * stride + n, to_floats(read<Bits>(&sums[r][n]) - zeros * totals[r]), scales);
      }
    });
  }

 private:
  using Bits = typename V::Bits;

  // Sums in registers would be spilled for the code round them.
  static constexpr bool kIsInline = kBits == 4 && !V::kDotsBytes;

  CPU_OPS_INLINE static auto to_floats(Bits x) {
    return __builtin_convertvector(bit_cast<typename V::Ints>(x), typename V::Floats);
  }

  template <class Sums>
  CPU_OPS_INLINE static void add_rounds(Sums& tile, Rows<const std::byte> left, Rows<const std::byte> right,
                                        Index depth, Prefetcher& prefetcher) {
    Prefetcher ahead = prefetcher;
    if (depth <= 0) __builtin_unreachable();
    for (; depth > 0; depth -= Sums::kRound) {
      tile.add(left, right, ahead);
      left.data += Sums::kRound * kBytes<Left>;
      right.data += Sums::kRound * kDepthBytes<kCode>;
    }
    prefetcher = ahead;
  }

  // A function of its own, or its loop would be short of integer registers.
  template <int kHeight, int kPanels>
  [[gnu::noinline]] static void add_piece(Rows<const std::byte> left, Rows<const std::byte> right, const Piece& piece,
                                          Rows<float> partial, Prefetcher& ahead) {
    IntegerSumsOf<V, kBits, kHeight, kPanels> tile;
    tile.load(partial.data, partial.stride, piece.goes_on);
    add_rounds(tile, left, right, piece.size(), ahead);
    tile.store(partial.data, partial.stride);
  }

  // A row's sum over a piece.
  CPU_OPS_INLINE static Bits total_of(const QuantizedGemm& product, const Piece& piece, Index row) {
    const auto at = [&](std::size_t depth) CPU_OPS_INLINE_LAMBDA {
      return read<std::uint32_t>(product.a_prefix_sums.data + row * product.a_prefix_sums.stride + depth / kChunk) +
             Bits{};
    };
    return at(piece.end - product.k_begin) - at(piece.begin - product.k_begin);
  }

  // Takes the zero points out of a piece's partial sums, and folds them in if the group ends here.
  [[gnu::noinline]] static void settle(const QuantizedGemm& product, Piece piece, Index row, Index rows, Index column,
                                       Index width) {
    for (Index n = column; n < column + width; n += V::kLanes) {
      const Columns<V> columns(*product.layout, piece, n / kPanel, n % kPanel);
      const auto zeros = bit_cast<Bits>(columns.zeros());
      for (Index r = row; r < row + rows; ++r) {
        const Index at = r * product.c.stride + n;
        Bits sum = read<Bits>(product.partial + at) - zeros * total_of(product, piece, r);
        if (piece.is_last) {
          if (product.a_zero_points) sum -= columns.sums() * static_cast<std::uint32_t>(product.a_zero_points[r]);
          fold<V>(product.c.data + at, to_floats(sum), columns.scales());
        } else {
          write(product.partial + at, sum);
        }
      }
    }
  }
};

template <class V, Code kCode>
void multiply_integers(const QuantizedGemm& product) {
  TileRunner<IntegerTiles<V, kCode>>::multiply(product, (product.k_end - product.k_begin) / kStepDepth<kCode>);
}

template <class V, class T>
Range find_range(const std::byte* row, const std::byte* by_k, Index depth) {
  typename V::Floats high = {};
  typename V::Floats negated_low = {};
  typename V::Ints not_finite = {};
  for (Index k = 0; k < depth; k += V::kLanes) {
    auto x = load_some<V>(as<T>(row) + k, depth - k);
    if (by_k) x *= load_some<V>(as<T>(by_k) + k, depth - k);
    high = V::max(high, x);
    negated_low = V::max(negated_low, -x);
    not_finite |= x * 0.0F != 0;
  }
  const float poison = V::reduce_sum(not_finite ? V::broadcast(__builtin_nanf("")) : typename V::Floats{});
  return {poison - V::reduce_max(negated_low), poison + V::reduce_max(high)};
}

template <class Value, int... kAt>
CPU_OPS_INLINE Value swap_middles(Value x, std::integer_sequence<int, kAt...> /*lanes*/) {
  return shuffle<(kAt % 4 == 1 ? kAt + 1 : kAt % 4 == 2 ? kAt - 1 : kAt)...>(x, x);
}

template <class V, class T, class Left>
void quantize(const QuantizeA& original) {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  // Adding this rounds to an integer, to nearest even, and leaves its two's complement in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const QuantizeA task = original;  // So that the compiler knows that the stores leave it alone.
  const T* const weight = as<T>(task.scaling.by_k);

  for (Index r = 0; r < task.m; ++r) {
    const T* const from = as<T>(task.x.data) + r * task.x.stride;
    Left* const to = as<Left>(task.a.data) + r * task.a.stride;
    std::int32_t* total = task.prefix_sums.data + r * task.prefix_sums.stride;
    const float factor = weight ? task.scaling.by_row[r] : 1;
    const Floats scale = V::broadcast(task.scales[r]);
    const auto zero = static_cast<float>(task.zero_points[r]);
    const Floats low = V::broadcast(-128 - zero);
    const Floats high = V::broadcast(127 - zero);
    *total = 0;
    for (Index chunk = 0; chunk < task.k; chunk += kChunk, ++total) {
      // Padding becomes the zero point, and meets weights that are zero.
      const auto load = [&](const T* row, Index k) CPU_OPS_INLINE_LAMBDA {
        if (chunk + kChunk <= task.k) [[likely]]
          return V::load(row + k);
        return k < task.k ? load_some<V>(row + k, task.k - k) : Floats{};
      };
      Floats sum = {};
      CPU_OPS_UNROLL
      for (Index i = 0; i < kChunk; i += V::kLanes) {
        const Index k = chunk + i;
        Floats x = (weight ? load(from, k) * load(weight, k) * factor : load(from, k)) / scale;
        x = x < high ? x : high;  // Which also rids it of NaN.
        x = V::max(x, low) + kRounder + zero;
        sum += x - kRounder;
        if constexpr (sizeof(Left) == 2) {
          V::narrow(to + k, swap_middles(bit_cast<Bits>(x), std::make_integer_sequence<int, V::kLanes>()) & 0xffff);
        } else {
          V::narrow_bytes(to + k, bit_cast<Bits>(x));
        }
      }
      total[1] = total[0] + static_cast<std::int32_t>(V::reduce_sum(sum));
    }
  }
}

}  // namespace
}  // namespace cpu_ops::quantized
