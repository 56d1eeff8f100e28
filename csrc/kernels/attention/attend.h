// One tile of attention: scores = queries * keys, softmax, states += weights * values.
#pragma once

#include "kernels/attention/kv_block.h"
#include "kernels/attention/softmax.h"
#include "kernels/gemm/gemm.h"

namespace cpu_ops {
namespace {

// A group is as many rows as the tallest tile takes. Its queries, weights and states stay in L1 from one
// product to the next, while keys and values stream past.
template <class V, class T>
class RowGroup {
 public:
  // The group prefetches part `share` of `shares` of what comes next.
  RowGroup(const AttentionTile& tile, Index first, Index rows, Index share, Index shares)
      : tile_(tile), info_(tile.row_info + first), first_(first), rows_(rows), share_(share), shares_(shares) {}

  void attend() {
    score(info_[0].begin, info_[rows_ - 1].end);
    ScoreRow<V, T> scores[kTileRows<V>];
    for (Index r = 0; r < rows_; ++r) scores[r].open(weights_[r], tile_, info_[r], state(r));
    for (Index r = 0; r < rows_; ++r) scores[r].weigh();

    // A weight of zero would not hide a NaN, so no row multiplies a value that it does not see. The tokens that all
    // rows see go through the full tile, and the few on either side through rows that have the same bounds.
    const Index begin = round_up(info_[rows_ - 1].begin, V::kPack);
    const Index end = max(begin, round_down(info_[0].end, V::kPack));
    add_fringes(0, begin);
    add_values(0, rows_, begin, end);
    add_fringes(end, tile_.start + kTileTokens);
  }

 private:
  using Left = typename V::Left;

  // Strides that are no power of two keep the rows in different cache sets.
  static constexpr Index kWeightStride = kTileTokens + kPanel;

  [[nodiscard]] float* state(Index row) const { return tile_.states.data + (first_ + row) * tile_.states.stride; }

  // The two products each prefetch a half of run `i` of the next tile: its keys as one stream, and its values as
  // another.
  [[nodiscard]] Prefetch next_half(Index i, Index half) const {
    if (i >= tile_.next->count) return {};
    const Segment& run = tile_.next->at[i];
    const Index bytes = key_offset(tile_.shape, round_up(run.count, kPanel)) * kBytes<T> / (2 * shares_);
    return {run.block + key_offset(tile_.shape, run.offset) * kBytes<T> + (2 * share_ + half) * bytes, bytes, 2,
            value_offset(tile_.shape, 0, 0) * kBytes<T>};
  }

  void score(Index begin, Index end) {
    const BlockShape shape = tile_.shape;
    for (Index i = 0; i < tile_.segments->count; ++i) {
      const Segment& run = tile_.segments->at[i];
      const Index from = round_down(max(begin, run.start), kPanel);
      const Index to = min(end, run.start + run.count);
      if (from >= to) continue;
      const T* const keys = as<T>(run.block) + key_offset(shape, run.offset + from - run.start);
      const Gemm product = {
          .a = {tile_.queries.data + first_ * tile_.queries.stride * kBytes<Left>, tile_.queries.stride},
          .b = {as_bytes(keys), key_offset(shape, kPanel)},
          .c = {&weights_[0][from - tile_.start], kWeightStride},
          .m = rows_,
          .panels = ceil_div(to - from, kPanel),
          .k = round_down(shape.head_size, V::kPack),
          .next = next_half(i, 0),
      };
      multiply<V, T>(product);
      if (product.k < shape.head_size) score_last_depths(product);
    }
  }

  // Pads the last elements of the keys to a whole group, and goes on with `product` over those.
  [[gnu::noinline]] void score_last_depths(Gemm product) const {
    alignas(kCacheLine) T panels[kTileTokens / kPanel][kPanel * V::kPack];
    for (Index p = 0; p < product.panels; ++p) {
      const T* const rest = as<T>(product.b.data) + p * product.b.stride + product.k * kPanel;
      gather_panel<V>(rest, {.row_stride = 1, .column_stride = kPanel}, kPanel, 0, tile_.shape.head_size - product.k,
                      panels[p]);
    }
    product.a.data += product.k * kBytes<Left>;
    product.b = {as_bytes(panels), kPanel * V::kPack};
    product.k = V::kPack;
    product.accumulate = true;
    product.next = {};
    multiply<V, T>(product);
  }

  void add_fringes(Index begin, Index end) {
    if (max(begin, tile_.start) >= min(end, tile_.start + kTileTokens)) return;
    for (Index r = 0, rows = 0; r < rows_; r += rows) {
      const QueryRow& info = info_[r];
      for (rows = 1; r + rows < rows_ && info_[r + rows].begin == info.begin && info_[r + rows].end == info.end;)
        ++rows;
      add_values(r, rows, max(begin, info.begin), min(end, info.end));
    }
  }

  void add_values(Index row, Index rows, Index begin, Index end) {
    for (Index i = 0; i < tile_.segments->count; ++i) {
      const Segment& run = tile_.segments->at[i];
      const Index from = max(begin, run.start);
      const Index to = min(end, run.start + run.count);
      if (from >= to) continue;

      // Whole groups of V::kPack tokens are read where they lie. One that the rows see only part of is masked first.
      const Index inner_begin = min(to, round_up(from, V::kPack));
      const Index inner_end = max(inner_begin, round_down(to, V::kPack));
      if (from < inner_begin) add_part_of_group(weighing(run, row, rows, from), from, inner_begin);
      if (inner_begin < inner_end) {
        Gemm product = weighing(run, row, rows, inner_begin);
        product.k = inner_end - inner_begin;
        product.next = next_half(i, 1);
        multiply<V, T>(product);
      }
      if (inner_end < to) add_part_of_group(weighing(run, row, rows, inner_end), inner_end, to);
      if (tile_.shape.head_size % kPanel != 0) add_last_columns(weighing(run, row, rows, from), run, from, to);
    }
  }

  // The product of weights and the whole panels of values, over the group that holds `token`.
  [[nodiscard]] Gemm weighing(const Segment& run, Index row, Index rows, Index token) const {
    token = round_down(token, V::kPack);
    const Index slot = run.offset + token - run.start;
    return {
        .a = {as_bytes(weights_[row]) + (token - tile_.start) * kBytes<Left>,
              kWeightStride * kBytes<float> / kBytes<Left>},
        .b = {run.block + value_offset(tile_.shape, slot, 0) * kBytes<T>, tile_.shape.size * kPanel},
        .c = {state(row) + kStateValues, tile_.states.stride},
        .m = rows,
        .panels = tile_.shape.head_size / kPanel,
        .k = V::kPack,
        .accumulate = true,
    };
  }

  [[gnu::noinline]] void add_part_of_group(Gemm product, Index begin, Index end) const {
    constexpr int kGroup = kPanel * V::kPack;
    constexpr int kSide = kLineBytes / sizeof(T);
    T pattern[kSide];
    for (Index i = 0; i < kSide; ++i) {
      const Index token = round_down(begin, V::kPack) + i % V::kPack;
      __builtin_memset(pattern + i, token >= begin && token < end ? 0xff : 0, sizeof(T));
    }
    alignas(kCacheLine) T panels[kMaxHeadSize / kPanel][kGroup];
    for (Index p = 0; p < product.panels; ++p) {
      const T* const group = as<T>(product.b.data) + p * product.b.stride;
      for (int i = 0; i < kGroup; i += kSide) write(panels[p] + i, read<Line>(group + i) & read<Line>(pattern));
    }
    product.b = {as_bytes(panels), kGroup};
    multiply<V, T>(product);
  }

  // Pads the last columns of the values to a whole panel, and goes on with `product` over that.
  [[gnu::noinline]] void add_last_columns(Gemm product, const Segment& run, Index begin, Index end) const {
    const Index column = product.panels * kPanel;
    const Index width = value_width(tile_.shape, column);
    const Index first = round_down(begin, V::kPack);
    const T* const values = as<T>(run.block) + value_offset(tile_.shape, run.offset + first - run.start, column);
    alignas(kCacheLine) T panel[kTileTokens * kPanel];
    gather_panel<V>(values, {.row_stride = 1, .column_stride = width}, width, begin - first, end - first, panel);
    product.c.data += column;
    product.b.data = as_bytes(panel);
    product.panels = 1;
    product.k = end - first;
    multiply<V, T>(product);
  }

  const AttentionTile& tile_;
  const QueryRow* info_;
  Index first_;
  Index rows_;
  Index share_;
  Index shares_;
  alignas(kCacheLine) float weights_[kTileRows<V>][kWeightStride];
};

template <class V, class T>
void attend(const AttentionTile& tile) {
  const TilePasses<V> groups(tile.rows);
  for (Index group = 0; group < groups.count(); ++group) {
    RowGroup<V, T>(tile, groups.first_row(group), groups.height(group), group, groups.count()).attend();
  }
}

}  // namespace
}  // namespace cpu_ops
