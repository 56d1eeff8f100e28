// The order inside a cache block, and its writer.
//
// Both halves are laid out as the right-hand side of a product, so attention runs on the tile of linear
// layers:
//
//   keys    [size / kPanel][head_size][kPanel]    columns are tokens, depth is the head
//   values  [head_size / kPanel][size][kPanel]    columns are the head, depth is tokens
//
// As in any panel, V::kPack depths lie together. A block has no padding, so what does not fill such a group or such a
// panel lies plainly after those that it follows: the last depths of a key panel as [depths][kPanel], and the last
// columns of the values as [size][columns]. Attention pads these as it goes.
#pragma once

#include "contract/attention.h"
#include "kernels/gemm/pack.h"

namespace cpu_ops {
namespace {

// The offset of the key panel that starts at `slot`.
constexpr Index key_offset(BlockShape shape, Index slot) { return slot * shape.head_size; }

// The width of the value panel that starts at element `column` of the head.
constexpr Index value_width(BlockShape shape, Index column) { return min(kPanel, shape.head_size - column); }

// The offset of a slot's row in that panel.
constexpr Index value_offset(BlockShape shape, Index slot, Index column) {
  return (shape.head_size + column) * shape.size + slot * value_width(shape, column);
}

template <class V, class T>
void write_keys(const CacheWrite& task) {
  const Index head_size = task.shape.head_size;
  const Index grouped = round_down(head_size, V::kPack);
  for (Index i = 0; i < task.count; ++i) {
    const Index column = (task.offset + i) % kPanel;
    const T* const key = as<T>(task.keys.data) + i * task.keys.stride;
    T* const panel = as<T>(task.block) + key_offset(task.shape, task.offset + i - column);
    if (i < column || task.count - (i - column) < kPanel) {
      for (Index d = 0; d < grouped; ++d) panel[panel_index<V>(d, column)] = key[d];
    } else if (column == 0) {
      pack<V, T>({as_bytes(key), task.keys.stride, 1}, kPanel, grouped, {as_writable_bytes(panel), 0}, {});
    }
    for (Index d = grouped; d < head_size; ++d) panel[d * kPanel + column] = key[d];
  }
}

template <class V, class T>
void write_values(const CacheWrite& task) {
  for (Index column = 0; column < task.shape.head_size; column += kPanel) {
    const Index width = value_width(task.shape, column);
    T* const panel = as<T>(task.block) + value_offset(task.shape, 0, column);
    for (Index i = 0; i < task.count; ++i) {
      const Index slot = task.offset + i;
      const T* const value = as<T>(task.values.data) + i * task.values.stride + column;
      if (width < kPanel) {
        copy(panel + slot * width, value, width);
      } else if (slot % V::kPack == 0 && task.count - i >= V::kPack) {
        interleave_rows<V, T>({value, task.values.stride}, panel + slot * kPanel);
        i += V::kPack - 1;
      } else {
        for (Index n = 0; n < kPanel; ++n) panel[panel_index<V>(slot, n)] = value[n];
      }
    }
  }
}

template <class V, class T>
void write_block(const CacheWrite& task) {
  write_keys<V, T>(task);
  write_values<V, T>(task);
}

}  // namespace
}  // namespace cpu_ops
