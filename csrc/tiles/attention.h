// One tile of attention: scores = queries * keys, softmax, states += weights * values.
#pragma once

#include "tiles/kv_block.h"
#include "tiles/product.h"
#include "tiles/softmax.h"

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
    for (Index r = 0; r < rows_; ++r) weigh_row<V, T>(weights_[r], tile_, info_[r], state(r));

    // A weight of zero would not hide a NaN, so no row multiplies a value that it does not see. The tokens
    // that all rows see go through the full tile, and the few on either side through rows that have the same
    // bounds.
    const Index begin = info_[rows_ - 1].begin;
    const Index end = max(begin, info_[0].end);
    add_fringes(0, begin);
    add_values(0, rows_, begin, end);
    add_fringes(end, tile_.start + kTileTokens);
  }

 private:
  // Strides that are no power of two keep the rows in different cache sets.
  static constexpr Index kWeightStride = kTileTokens + kPanel;

  [[nodiscard]] float* state(Index row) const { return tile_.states.data + (first_ + row) * tile_.states.stride; }

  [[nodiscard]] Prefetch part_of(const std::byte* block, Index offset, Index tokens) const {
    if (!block) return {};
    const Index bytes = tokens * tile_.shape.head_size * kBytes<T> / shares_;
    return {block + offset * kBytes<T> + share_ * bytes, bytes};
  }

  void score(Index begin, Index end) {
    const BlockShape shape = tile_.shape;
    for (const Run* run = tile_.runs; run != tile_.runs + tile_.run_count; ++run) {
      const Index from = round_down(max(begin, run->start), kPanel);
      const Index to = min(end, run->start + run->count);
      if (from >= to) continue;
      const T* const keys = as<T>(run->block) + key_offset(shape, run->offset + from - run->start);
      multiply<V, T>({
          .left = {tile_.queries.data + first_ * tile_.queries.stride, tile_.queries.stride},
          .right = {as_bytes(keys), key_offset(shape, kPanel)},
          .sums = {&weights_[0][from - tile_.start], kWeightStride},
          .rows = rows_,
          .panels = ceil_div(to - from, kPanel),
          .depth = shape.head_size,
          .next = part_of(run->block, value_offset(shape, 0, 0) + key_offset(shape, run->offset), run->count),
      });
    }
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
    const BlockShape shape = tile_.shape;
    const Index whole = round_down(shape.head_size, kPanel);
    const Run* const last = tile_.runs + tile_.run_count - 1;
    for (const Run* run = tile_.runs; run <= last; ++run) {
      const Index from = max(begin, run->start);
      const Index to = min(end, run->start + run->count);
      if (from >= to) continue;
      const Index slot = run->offset + from - run->start;
      const T* const block = as<T>(run->block);
      Product product{
          .left = {&weights_[row][from - tile_.start], kWeightStride},
          .right = {as_bytes(block + value_offset(shape, slot, 0)), shape.size * kPanel},
          .sums = {state(row) + kStateValues, tile_.states.stride},
          .rows = rows,
          .panels = whole / kPanel,
          .depth = to - from,
          .accumulate = true,
          .next =
              run == last ? part_of(tile_.next_block, key_offset(shape, tile_.next_offset), run->count) : Prefetch{},
      };
      multiply<V, T>(product);
      if (whole < shape.head_size) add_narrow_panel(product, block + value_offset(shape, slot, whole));
    }
  }

  // Pads the last columns of a head to a whole panel, and goes on with `product` over that.
  [[gnu::noinline]] void add_narrow_panel(Product product, const T* values) const {
    const Index width = tile_.shape.head_size % kPanel;
    alignas(kCacheLine) T panel[kTileTokens * kPanel];
    gather_panel(values, {.row_stride = 1, .column_stride = width}, width, 0, product.depth, panel);
    product.sums.data += product.panels * kPanel;
    product.right.data = as_bytes(panel);
    product.panels = 1;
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
  const Index groups = ceil_div(tile.rows, kTileRows<V>);
  for (Index group = 0, first = 0; group < groups; ++group) {
    const Index rows = ceil_div(tile.rows - first, groups - group);
    RowGroup<V, T>(tile, first, rows, group, groups).attend();
    first += rows;
  }
}

}  // namespace
}  // namespace cpu_ops
