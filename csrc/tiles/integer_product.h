// Int8 inputs times integer weights, and the rounding of those inputs.
//
// With x and w as stored, and a and z their zero points, a group's sum of (x - a)(w - z) is
// sum(x w) - z sum(x) - a sum(w - z). The terms may wrap round in int32. The result does not: see
// core/quantized_weight.cpp.
#pragma once

#include "tiles/groups.h"
#include "tiles/integer_sums.h"

namespace cpu_ops {
namespace {

template <class V, Code kCode>
struct IntegerTiles {
  static constexpr int kBits = kCode == Code::kInt4 ? 4 : 8;
  static constexpr int kRows = sizeof V::kIntegerPanels / sizeof V::kIntegerPanels[0];
  static constexpr int kRowStep = V::kRowStep;
  static constexpr int panels(Index rows) { return V::kIntegerPanels[rows - 1]; }
  using Left = typename IntegerSumsOf<V, kBits, 1, 1>::Left;

  template <int kHeight, int kPanels>
  [[gnu::noinline]] static void run(const QuantizedProduct& product, Index row, Index panel, Prefetcher& prefetcher) {
    const QuantizedLayout& layout = *product.layout;
    const Index stride = product.sums.stride;
    float* const partial = product.partial + row * stride + panel * kPanel;
    Rows<const std::byte> left = {product.left.data + row * product.left.stride * kBytes<Left>,
                                  product.left.stride * kBytes<Left>};
    Rows<const std::byte> right = {
        product.right + panel * layout.panel_bytes + layout.codes_at + product.begin * kDepthBytes<kCode>,
        layout.panel_bytes};
    Prefetcher ahead = prefetcher;

    for_each_piece(product, layout.depth, [&](const Piece& piece) CPU_OPS_INLINE_LAMBDA {
      IntegerSumsOf<V, kBits, kHeight, kPanels> tile;
      tile.load(partial, stride, piece.goes_on);
      for (Index k = piece.begin; k < piece.end; k += kChunk) {
        tile.add(left, right, ahead);
        left.data += kChunk * kBytes<Left>;
        right.data += kChunk * kDepthBytes<kCode>;
      }
      tile.store(partial, stride);
      settle<kHeight>(product, piece, row, panel * kPanel, (panel + kPanels) * kPanel);
    });
    prefetcher = ahead;
  }

 private:
  // Takes the zero points out of a piece's sums, and folds them in if the group ends here.
  template <int kHeight>
  CPU_OPS_INLINE static void settle(const QuantizedProduct& product, const Piece& piece, Index row, Index begin,
                                    Index end) {
    using Bits = typename V::Bits;
    const Index stride = product.sums.stride;
    float* const partial = product.partial + row * stride;
    float* const sums = product.sums.data + row * stride;
    const std::int32_t* const left_zeros = piece.is_last ? product.left_zero_points : nullptr;
    std::uint32_t totals[kHeight];
    CPU_OPS_UNROLL
    for (int r = 0; r < kHeight; ++r) {
      const std::int32_t* const running = product.left_totals.data + (row + r) * product.left_totals.stride;
      totals[r] = running[static_cast<std::size_t>(piece.end - product.begin) / kChunk] -
                  running[static_cast<std::size_t>(piece.begin - product.begin) / kChunk];
    }
    for (Index n = begin; n < end; n += V::kLanes) {
      const Columns<V> columns(*product.layout, piece, n);
      const auto zeros = bit_cast<Bits>(columns.zeros());
      const auto scales = columns.scales();
      CPU_OPS_UNROLL
      for (int r = 0; r < kHeight; ++r) {
        Bits sum = read<Bits>(partial + r * stride + n) - zeros * totals[r];
        if (left_zeros) [[unlikely]]
          sum -= columns.sums() * static_cast<std::uint32_t>(left_zeros[row + r]);
        if (piece.is_last) {
          fold<V>(sums + r * stride + n, __builtin_convertvector(bit_cast<typename V::Ints>(sum), typename V::Floats),
                  scales, piece);
        } else {
          write(partial + r * stride + n, sum);
        }
      }
    }
  }
};

template <class V, Code kCode>
void multiply_integers(const QuantizedProduct& product) {
  TileRunner<IntegerTiles<V, kCode>>::multiply(product, (product.end - product.begin) / 8);
}

template <class V, class T>
Range find_range(const std::byte* row, const std::byte* by_depth, Index depth) {
  typename V::Floats high = {};
  typename V::Floats negated_low = {};
  typename V::Ints not_finite = {};
  for (Index k = 0; k < depth; k += V::kLanes) {
    auto x = load_some<V>(as<T>(row) + k, depth - k);
    if (by_depth) x *= load_some<V>(as<T>(by_depth) + k, depth - k);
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
void quantize(const Quantization& original) {
  using Floats = typename V::Floats;
  using Bits = typename V::Bits;
  // Adding this rounds to an integer, to nearest even, and leaves its two's complement in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const Quantization task = original;  // So that the compiler knows that the stores leave it alone.
  const T* const weight = as<T>(task.scaling.by_depth);

  for (Index r = 0; r < task.rows; ++r) {
    const T* const from = as<T>(task.in.data) + r * task.in.stride;
    Left* const to = as<Left>(task.left.data) + r * task.left.stride;
    std::int32_t* total = task.totals.data + r * task.totals.stride;
    const float factor = weight ? task.scaling.by_row[r] : 1;
    const Floats scale = V::broadcast(task.scales[r]);
    const auto zero = static_cast<float>(task.zero_points[r]);
    *total = 0;
    for (Index chunk = 0; chunk < task.depth; chunk += kChunk, ++total) {
      Floats sum = {};
      for (Index k = chunk; k < chunk + kChunk; k += V::kLanes) {
        // Padding becomes the zero point, and meets weights that are zero.
        const Index count = task.depth - k;
        Floats x = count > 0 ? load_some<V>(from + k, count) : Floats{};
        if (weight && count > 0) x = x * load_some<V>(weight + k, count) * factor;
        x = -V::max(-V::max(x / scale, V::broadcast(-128 - zero)), V::broadcast(zero - 127));
        x = (x == x ? x : Floats{}) + kRounder + zero;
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
}  // namespace cpu_ops
