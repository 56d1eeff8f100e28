// The order inside a cache block, and its writer.
//
// Both halves are laid out as the right-hand side of a product, so attention runs on the tile of linear
// layers:
//
//   keys    [size / kPanel][head_size][kPanel]    columns are tokens, depth is the head
//   values  [head_size / kPanel][size][kPanel]    columns are the head, depth is tokens
//
// A block has no padding. Where kPanel does not divide the head size, the last panel of values is narrower.
#pragma once

#include "contract/attention.h"
#include "tiles/layout.h"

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
void write_block(const CacheWrite& task) {
  const BlockShape shape = task.shape;
  T* const block = as<T>(task.block);

  for (Index i = 0; i < task.count;) {
    const Index slot = task.offset + i;
    const T* const key = as<T>(task.keys.data) + i * task.keys.stride;
    T* const panel = block + key_offset(shape, round_down(slot, kPanel));
    if (slot % kPanel == 0 && task.count - i >= kPanel) {
      pack<V, T>({as_bytes(key), task.keys.stride, 1}, kPanel, shape.head_size,
                 {reinterpret_cast<std::byte*>(panel), 0}, {});
      i += kPanel;
    } else {
      for (Index d = 0; d < shape.head_size; ++d) panel[d * kPanel + slot % kPanel] = key[d];
      ++i;
    }
  }

  for (Index column = 0; column < shape.head_size; column += kPanel) {
    const Index width = value_width(shape, column);
    T* const panel = block + value_offset(shape, task.offset, column);
    for (Index i = 0; i < task.count; ++i) {
      const T* const value = as<T>(task.values.data) + i * task.values.stride + column;
      // A constant size makes the usual case a move or two.
      width == kPanel ? copy_vectors<V, kPanel>(panel + i * kPanel, value) : copy(panel + i * width, value, width);
    }
  }
}

}  // namespace
}  // namespace cpu_ops
