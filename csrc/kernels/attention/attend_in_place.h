// Attention of a few rows to a whole tile of dense keys and values, as in decode.
//
// For so few rows, copying the tile into the layout of a cache block takes longer than attending to it. This has the
// three steps of attend.h, but its GEMMs read the user's arrays.
#pragma once

#include "kernels/attention/softmax.h"
#include "kernels/gemm/in_place.h"

namespace cpu_ops {
namespace {

template <class V, class T>
void attend_in_place(const AttentionTile& tile, Rows<const std::byte> keys, Rows<const std::byte> values) {
  const Index head_size = tile.shape.head_size;
  const Index key_stride_bytes = keys.stride * kBytes<T>;
  alignas(kCacheLine) float scores[V::kMaxTransposingRows][kTileTokens];

  // The first GEMM prefetches the next tile's keys. The second prefetches its values by itself.
  multiply_in_place<V, T>(
      {.a = tile.queries,
       .c = {scores[0], kTileTokens},
       .m = tile.rows,
       .panels = kTileTokens / kPanel,
       .k = head_size,
       .next = {keys.data + kTileTokens * key_stride_bytes, head_size * kBytes<T>, kTileTokens, key_stride_bytes}},
      {.data = keys.data, .row_stride = keys.stride, .column_stride = 1});

  for (Index r = 0; r < tile.rows; ++r) {
    ScoreRow<V, T> softmax;
    softmax.update_max(scores[r], tile, tile.row_info[r], tile.states.data + r * tile.states.stride);
    softmax.exponentiate();
  }

  multiply_in_place<V, T>({.a = {as_bytes(scores), kTileTokens * kBytes<float> / kBytes<typename V::PackedA>},
                           .c = {tile.states.data + kStateValues, tile.states.stride},
                           .m = tile.rows,
                           .panels = head_size / kPanel,
                           .k = kTileTokens,
                           .accumulate = true},
                          {.data = values.data, .row_stride = 1, .column_stride = values.stride});
}

}  // namespace
}  // namespace cpu_ops
