// Online softmax: turning a tile's scores into weights, and folding states together.
#pragma once

#include "contract/attention.h"
#include "tiles/math.h"

namespace cpu_ops {
namespace {

// What weights taken against `from` are multiplied by, to stand against the larger maximum `to`.
// Equal maxima give exactly 1, two empty states included.
template <class V>
CPU_OPS_INLINE float rebase(float from, float to) {
  return from == to ? 1 : exp<V>(V::broadcast(from - to))[0];
}

template <class V, class T>
CPU_OPS_INLINE typename V::Floats apply_mask(typename V::Floats scores, MaskKind kind, const std::byte* mask,
                                             Index token, Index count) {
  if (kind == MaskKind::kFloat32) return scores + load_some<V>(as<float>(mask) + token, count);
  if (kind == MaskKind::kQueryDtype) return scores + load_some<V>(as<T>(mask) + token, count);
  Lanes<std::int8_t, V::kLanes> keep = {};
  count >= V::kLanes ? __builtin_memcpy(&keep, mask + token, V::kLanes) : __builtin_memcpy(&keep, mask + token, count);
  return __builtin_convertvector(keep, typename V::Ints) != 0 ? scores : V::broadcast(-kInfinity);
}

// Turns the dot products in [begin, end) of a tile into scores, and returns the largest. Lanes outside that
// range become -infinity, whatever stale slots made of them. kPlain promises that only the scale applies.
template <class V, class T, bool kPlain>
CPU_OPS_INLINE float score_row(float* row, Index start, Index begin, Index end, const QueryRow& info,
                               const Scoring& scoring) {
  using Floats = typename V::Floats;
  const Floats scale = V::broadcast(scoring.softcap > 0 ? scoring.scale / scoring.softcap : scoring.scale);
  Floats largest = V::broadcast(-kInfinity);
  for (Index i = round_down(begin, V::kLanes); i < end; i += V::kLanes) {
    Floats scores = V::load(row + i) * scale;
    if constexpr (!kPlain) {
      const auto index = lane_numbers<V>() + static_cast<std::int32_t>(i);
      if (scoring.softcap > 0) scores = tanh<V>(scores) * scoring.softcap;
      if (info.slope != 0) {
        const auto distance = index + static_cast<std::int32_t>(start - info.position);
        scores = V::fma(V::broadcast(info.slope), __builtin_convertvector(distance, Floats), scores);
      }
      if (info.mask) scores = apply_mask<V, T>(scores, scoring.mask, info.mask, start + i, end - i);
      const auto seen = (index >= static_cast<std::int32_t>(begin)) & (index < static_cast<std::int32_t>(end));
      scores = seen ? scores : V::broadcast(-kInfinity);
    }
    V::store(row + i, scores);
    largest = V::max(largest, scores);
  }
  return V::reduce_max(largest);
}

// Turns one row of a tile from dot products into weights, in place, as a left operand.
// It also readies its state to take the weighted values.
template <class V, class T>
CPU_OPS_INLINE void weigh_row(float* row, const AttentionTile& tile, const QueryRow& info, float* state) {
  const Index begin = max(info.begin - tile.start, 0);
  const Index end = min(info.end - tile.start, kTileTokens);
  if (begin >= end) return;

  const bool plain = end - begin == kTileTokens && tile.scoring.softcap == 0 && info.slope == 0 && !info.mask;
  const float largest = plain ? score_row<V, T, true>(row, tile.start, 0, kTileTokens, info, tile.scoring)
                              : score_row<V, T, false>(row, tile.start, begin, end, info, tile.scoring);
  if (largest > state[kStateMax]) {
    const float factor = rebase<V>(state[kStateMax], largest);
    float* const values = state + kStateValues;
    for (Index d = 0; d < tile.shape.head_size; d += V::kLanes) V::store(values + d, V::load(values + d) * factor);
    state[kStateSum] *= factor;
    state[kStateMax] = largest;
  }

  const float origin = state[kStateMax] == -kInfinity ? 0 : state[kStateMax];
  auto* const weights = reinterpret_cast<typename V::Left*>(row);
  typename V::Floats sum = {};
  for (Index i = round_down(begin, V::kLanes); i < end; i += V::kLanes) {
    V::store_left(weights + i, exp<V>(V::load(row + i) - origin));
    sum += V::load(weights + i);  // As rounded, so that the weights add up to 1.
  }
  state[kStateSum] += V::reduce_sum(sum);
}

// Merging with an empty state, on either side, changes no value.
template <class V>
void merge(float* state, const float* later, Index head_size) {
  const float largest = later[kStateMax] > state[kStateMax] ? later[kStateMax] : state[kStateMax];
  const float a = rebase<V>(state[kStateMax], largest);
  const float b = rebase<V>(later[kStateMax], largest);
  state[kStateMax] = largest;
  state[kStateSum] = state[kStateSum] * a + later[kStateSum] * b;
  for (Index i = kStateValues; i < kStateValues + head_size; i += V::kLanes) {
    V::store(state + i, V::load(state + i) * a + V::load(later + i) * b);
  }
}

// A row that saw no token gives zeros.
template <class V, class T>
void normalize(const float* state, float sink, float value_scale, Index head_size, std::byte* out) {
  const float largest = sink > state[kStateMax] ? sink : state[kStateMax];
  const float factor = rebase<V>(state[kStateMax], largest);
  const float total = state[kStateSum] * factor + (sink == -kInfinity ? 0 : rebase<V>(sink, largest));
  const float scale = total == 0 ? 0 : factor / total * value_scale;
  for (Index d = 0; d < head_size; d += V::kLanes) {
    // Adding 0 turns -0 into 0. That sign is all that a merge with an empty state can change.
    store_some<V>(as<T>(out) + d, V::load(state + kStateValues + d) * scale + 0.0F, head_size - d);
  }
}

}  // namespace
}  // namespace cpu_ops
