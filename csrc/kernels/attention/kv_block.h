// The layout of one KV head's part of a cache block, and the kernel that writes to it.
//
// The keys come first, and then the values. Both are stored as the panels of a GEMM's B operand, so that attention can
// use the microkernel of linear layers, with no transposes and no sums across lanes:
//
//   | keys: [size / kPanel][head_size][kPanel] | values: [head_size / kPanel][size][kPanel] |
//     N is the token, and K the head dimension   N is the head dimension, and K the token
//
// As in any panel, the V::kKMultiple values of a K step lie together.
//
// A block has no room for padding, so an unusual head size leaves two kinds of remainder. Attention copies them to a
// padded panel on the stack when it needs them.
//
// - Head dimensions of the keys that do not fill a K step end their panel, as [remainder][kPanel].
// - Head dimensions of the values that do not fill a panel end the block, as [size][remainder].
#pragma once

#include "contract/attention.h"
#include "kernels/gemm/pack.h"

namespace cpu_ops {
namespace {

// The offset of the panel of keys whose first token is `slot`. All offsets are in elements, from the block's start.
constexpr Index key_offset(BlockShape shape, Index slot) { return slot * shape.head_size; }

// The width of the panel of values that starts at head dimension `column`. Only the last can be less than kPanel.
constexpr Index value_width(BlockShape shape, Index column) { return min(kPanel, value_size(shape) - column); }

// The offset of the token at `slot` in that panel of values. In a whole panel, `slot` must start a K step.
constexpr Index value_offset(BlockShape shape, Index slot, Index column) {
  return (shape.head_size + column) * shape.size + slot * value_width(shape, column);
}

// A key is a column of its panel, so a single one is written element by element. If the call has all kPanel tokens of a
// panel, they are transposed together, when the loop reaches the first of them.
template <class V, class T>
void write_keys(const CacheWrite& task) {
  const Index head_size = task.shape.head_size;
  const Index in_whole_steps = round_down(head_size, V::kKMultiple);
  for (Index i = 0; i < task.count; ++i) {
    const Index column = (task.offset + i) % kPanel;
    const T* const key = as<T>(task.keys.data) + i * task.keys.stride;
    T* const panel = as<T>(task.block) + key_offset(task.shape, task.offset + i - column);
    if (i < column || task.count - (i - column) < kPanel) {
      for (Index d = 0; d < in_whole_steps; ++d) panel[panel_index<V>(d, column)] = key[d];
    } else if (column == 0) {
      pack_b<V, T>({as_bytes(key), task.keys.stride, 1}, kPanel, in_whole_steps, {as_writable_bytes(panel), 0}, {});
    }
    for (Index d = in_whole_steps; d < head_size; ++d) panel[d * kPanel + column] = key[d];
  }
}

// A value is a row of each panel. Tokens that fill a K step are written together, and others element by element. The
// tokens are the outer loop, so that the source is read in order.
template <class V, class T>
void write_values(const CacheWrite& task) {
  const BlockShape shape = task.shape;
  const Index stride = task.values.stride;
  T* const block = as<T>(task.block);
  for (Index i = 0, tokens = 0; i < task.count; i += tokens) {
    const Index slot = task.offset + i;
    const bool fills_step = slot % V::kKMultiple == 0 && task.count - i >= V::kKMultiple;
    tokens = fills_step ? V::kKMultiple : 1;
    for (Index column = 0; column < value_size(shape); column += kPanel) {
      const Index width = value_width(shape, column);
      T* const panel = block + value_offset(shape, 0, column);
      const T* const value = as<T>(task.values.data) + i * stride + column;
      if (width < kPanel) {
        for (Index t = 0; t < tokens; ++t) copy(panel + (slot + t) * width, value + t * stride, width);
      } else if (fills_step) {
        pack_k_step<V, T>({value, stride}, panel + slot * kPanel);
      } else {
        for (Index n = 0; n < kPanel; ++n) panel[panel_index<V>(slot, n)] = value[n];
      }
    }
  }
}

// A token's key touches every line of its panel, and the CPU would fetch those for the stores nearly one by one.
template <class T>
CPU_OPS_INLINE void prefetch_token(const T* block, BlockShape shape, Index slot) {
  const T* const keys = block + key_offset(shape, round_down(slot, kPanel));
  for (Index at = 0; at < kPanel * shape.head_size; at += kCacheLine / kBytes<T>) __builtin_prefetch(keys + at, 1);
  for (Index column = 0; column < value_size(shape); column += kPanel) {
    __builtin_prefetch(block + value_offset(shape, slot, column), 1);
  }
}

template <class V, class T>
void write_block(const CacheWrite& task) {
  if (task.next_block) prefetch_token(as<T>(task.next_block), task.shape, task.next_offset);
  write_keys<V, T>(task);
  write_values<V, T>(task);
}

}  // namespace
}  // namespace cpu_ops
