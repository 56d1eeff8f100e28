// Attention of some rows to one tile of tokens. It has three steps:
//
//   scores  = queries * keys        a GEMM whose N is the tokens, and whose K is the head size
//   weights = exp(scores - max)     the online softmax, in softmax.h
//   states += weights * values      a GEMM whose N is the head size, and whose K is the tokens
//
// Both GEMMs read their B operand straight from the cache: see kv_block.h. They take most of the time. In prefill on
// Zen 3 they are 78% of it, and the softmax is 16%.
#pragma once

#include "kernels/attention/kv_block.h"
#include "kernels/attention/softmax.h"
#include "kernels/gemm/gemm.h"

namespace cpu_ops {
namespace {

// Does all three steps for one block of up to MR rows. Their queries, scores and states stay in L1 from one step to the
// next, while the keys and values stream past. T is the element type of the cache.
template <class V, class T>
class RowBlockAttention {
 public:
  // This is row block number `block` of `blocks`. Each of them prefetches an equal share of the next tile.
  RowBlockAttention(const AttentionTile& tile, Index first_row, Index rows, Index block, Index blocks)
      : tile_(tile),
        info_(tile.row_info + first_row),
        first_row_(first_row),
        rows_(rows),
        block_(block),
        blocks_(blocks) {}

  void attend() {
    multiply_keys(info_[0].begin, info_[rows_ - 1].end);
    ScoreRow<V, T> softmax[kMaxMr<V>];
    for (Index r = 0; r < rows_; ++r) softmax[r].update_max(scores_[r], tile_, info_[r], state(r));
    for (Index r = 0; r < rows_; ++r) softmax[r].exponentiate();

    // A row must not multiply the value of a token that it does not attend to, even by a weight of zero: the value may
    // be NaN. So only the tokens that all the rows attend to go through one GEMM. The few before and after them, at the
    // edge of a sliding window and on the causal diagonal, go through smaller ones.
    const Index begin = round_up(info_[rows_ - 1].begin, V::kKMultiple);
    const Index end = max(begin, round_down(info_[0].end, V::kKMultiple));
    multiply_edge_values(0, begin);
    multiply_values(0, rows_, begin, end);
    multiply_edge_values(end, tile_.start + kTileTokens);
  }

 private:
  using PackedA = typename V::PackedA;

  // The stride is not a power of two, so that the rows fall into different cache sets.
  static constexpr Index kScoreStride = kTileTokens + kPanel;

  [[nodiscard]] float* state(Index row) const { return tile_.states.data + (first_row_ + row) * tile_.states.stride; }

  // What to prefetch while multiplying by segment `i`: this row block's share of segment `i` of the next tile. The GEMM
  // on keys takes half 0 of that share, and the GEMM on values half 1. The result has two rows, of which one is in the
  // segment's keys and the other in its values; a latent cache has only the first. Of dense arrays, half 0 is some of
  // the keys, and half 1 some of the values.
  [[nodiscard]] Prefetch prefetch_share(Index i, Index half) const {
    if (const Prefetch& dense = tile_.next_dense[half]; dense.data) {
      const Index first = dense.rows * block_ / blocks_;
      return {dense.data + first * dense.stride_bytes, dense.row_bytes, dense.rows * (block_ + 1) / blocks_ - first,
              dense.stride_bytes};
    }
    if (i >= tile_.next->count) return {};
    const Segment& segment = tile_.next->at[i];
    const Index bytes = key_offset(tile_.shape, round_up(segment.count, kPanel)) * kBytes<T> / (2 * blocks_);
    return {segment.block + key_offset(tile_.shape, segment.offset) * kBytes<T> + (2 * block_ + half) * bytes, bytes,
            tile_.shape.key_only_size > 0 ? 1 : 2, value_offset(tile_.shape, 0, 0) * kBytes<T>};
  }

  // The first GEMM, for those of tokens [begin, end) that are in the tile. It computes whole panels of scores, and the
  // softmax masks those that a row does not attend to.
  void multiply_keys(Index begin, Index end) {
    const BlockShape shape = tile_.shape;
    for (Index i = 0; i < tile_.segments->count; ++i) {
      const Segment& segment = tile_.segments->at[i];
      const Index from = round_down(max(begin, segment.start), kPanel);
      const Index to = min(end, segment.start + segment.count);
      if (from >= to) continue;
      const T* const keys = as<T>(segment.block) + key_offset(shape, segment.offset + from - segment.start);
      const Gemm gemm = {
          .a = {tile_.queries.data + first_row_ * tile_.queries.stride * kBytes<PackedA>, tile_.queries.stride},
          .b = {as_bytes(keys), key_offset(shape, kPanel)},
          .c = {&scores_[0][from - tile_.start], kScoreStride},
          .m = rows_,
          .panels = ceil_div(to - from, kPanel),
          .k = round_down(shape.head_size, V::kKMultiple),
          .next = prefetch_share(i, 0),
      };
      multiply<V, T>(gemm);
      if (gemm.k < shape.head_size) multiply_key_remainder(gemm);
    }
  }

  // Continues `gemm` over the last head dimensions of the keys, which do not fill a K step. It pads a copy of them.
  [[gnu::noinline]] void multiply_key_remainder(Gemm gemm) const {
    alignas(kCacheLine) T panels[kTileTokens / kPanel][kPanel * V::kKMultiple];
    for (Index p = 0; p < gemm.panels; ++p) {
      const T* const remainder = as<T>(gemm.b.data) + p * gemm.b.stride + gemm.k * kPanel;
      gather_panel<V>(remainder, {.row_stride = 1, .column_stride = kPanel}, kPanel, 0, tile_.shape.head_size - gemm.k,
                      panels[p]);
    }
    gemm.a.data += gemm.k * kBytes<PackedA>;
    gemm.b = {as_bytes(panels), kPanel * V::kKMultiple};
    gemm.k = V::kKMultiple;
    gemm.accumulate = true;
    gemm.next = {};
    multiply<V, T>(gemm);
  }

  // The second GEMM, for tokens [begin, end) that not every row attends to. Neighbouring rows that have the same
  // bounds, such as the heads of one query token, still run together.
  void multiply_edge_values(Index begin, Index end) {
    if (max(begin, tile_.start) >= min(end, tile_.start + kTileTokens)) return;
    for (Index r = 0, rows = 0; r < rows_; r += rows) {
      const QueryRow& info = info_[r];
      rows = 1;
      while (r + rows < rows_ && info_[r + rows].begin == info.begin && info_[r + rows].end == info.end) ++rows;
      multiply_values(r, rows, max(begin, info.begin), min(end, info.end));
    }
  }

  // The second GEMM, for `rows` rows from `row` on. All of them must attend to all of tokens [begin, end).
  void multiply_values(Index row, Index rows, Index begin, Index end) {
    for (Index i = 0; i < tile_.segments->count; ++i) {
      const Segment& segment = tile_.segments->at[i];
      const Index from = max(begin, segment.start);
      const Index to = min(end, segment.start + segment.count);
      if (from >= to) continue;

      // Whole K steps are read in place. At each end there may be one that is only partly inside the range.
      const Index inner_begin = min(to, round_up(from, V::kKMultiple));
      const Index inner_end = max(inner_begin, round_down(to, V::kKMultiple));
      if (from < inner_begin) multiply_partial_step(value_gemm(segment, row, rows, from), from, inner_begin);
      if (inner_begin < inner_end) {
        Gemm gemm = value_gemm(segment, row, rows, inner_begin);
        gemm.k = inner_end - inner_begin;
        gemm.next = prefetch_share(i, 1);
        multiply<V, T>(gemm);
      }
      if (inner_end < to) multiply_partial_step(value_gemm(segment, row, rows, inner_end), inner_end, to);
      if (value_size(tile_.shape) % kPanel != 0) {
        multiply_value_remainder(value_gemm(segment, row, rows, from), segment, from, to);
      }
    }
  }

  // Describes the GEMM of the softmax weights and the whole panels of values, over the one K step that holds `token`.
  [[nodiscard]] Gemm value_gemm(const Segment& segment, Index row, Index rows, Index token) const {
    token = round_down(token, V::kKMultiple);
    const Index slot = segment.offset + token - segment.start;
    return {
        .a = {as_bytes(scores_[row]) + (token - tile_.start) * kBytes<PackedA>,
              kScoreStride * kBytes<float> / kBytes<PackedA>},
        .b = {segment.block + value_offset(tile_.shape, slot, 0) * kBytes<T>, tile_.shape.size * kPanel},
        .c = {state(row) + kStateValues, tile_.states.stride},
        .m = rows,
        .panels = value_size(tile_.shape) / kPanel,
        .k = V::kKMultiple,
        .accumulate = true,
    };
  }

  // Runs `gemm`, which covers one K step, on a copy of the values in which the tokens outside [begin, end) are zero.
  [[gnu::noinline]] void multiply_partial_step(Gemm gemm, Index begin, Index end) const {
    constexpr int kStepElements = kPanel * V::kKMultiple;
    constexpr int kSide = kSubvectorBytes / sizeof(T);
    T mask[kSide];
    for (Index i = 0; i < kSide; ++i) {
      const Index token = round_down(begin, V::kKMultiple) + i % V::kKMultiple;
      __builtin_memset(mask + i, token >= begin && token < end ? 0xff : 0, sizeof(T));
    }
    alignas(kCacheLine) T panels[kMaxHeadSize / kPanel][kStepElements];
    for (Index p = 0; p < gemm.panels; ++p) {
      const T* const values = as<T>(gemm.b.data) + p * gemm.b.stride;
      for (int i = 0; i < kStepElements; i += kSide)
        write(panels[p] + i, read<Subvector>(values + i) & read<Subvector>(mask));
    }
    gemm.b = {as_bytes(panels), kStepElements};
    multiply<V, T>(gemm);
  }

  // Runs `gemm` for tokens [begin, end) on the last head dimensions of the values, which do not fill a panel. It pads a
  // copy of them.
  [[gnu::noinline]] void multiply_value_remainder(Gemm gemm, const Segment& segment, Index begin, Index end) const {
    const Index column = gemm.panels * kPanel;
    const Index width = value_width(tile_.shape, column);
    const Index first = round_down(begin, V::kKMultiple);
    const T* const values =
        as<T>(segment.block) + value_offset(tile_.shape, segment.offset + first - segment.start, column);
    alignas(kCacheLine) T panel[kTileTokens * kPanel];
    gather_panel<V>(values, {.row_stride = 1, .column_stride = width}, width, begin - first, end - first, panel);
    gemm.c.data += column;
    gemm.b.data = as_bytes(panel);
    gemm.panels = 1;
    gemm.k = end - first;
    multiply<V, T>(gemm);
  }

  const AttentionTile& tile_;
  const QueryRow* info_;  // Of this block's rows.
  Index first_row_;
  Index rows_;
  Index block_;
  Index blocks_;

  // The first GEMM's C. The softmax overwrites each row with its weights, which are the second GEMM's A.
  alignas(kCacheLine) float scores_[kMaxMr<V>][kScoreStride];
};

template <class V, class T>
void attend(const AttentionTile& tile) {
  const RowBlocksOf<V> blocks(tile.rows);
  for (Index block = 0; block < blocks.count(); ++block) {
    RowBlockAttention<V, T>(tile, blocks.first_row(block), blocks.rows(block), block, blocks.count()).attend();
  }
}

}  // namespace
}  // namespace cpu_ops
