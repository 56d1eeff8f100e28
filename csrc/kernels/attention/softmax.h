// Online softmax: turning a tile's scores into weights, and folding states together.
#pragma once

#include "contract/attention.h"
#include "kernels/simd/math.h"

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

// One row of a tile, which turns from dot products into weights in place. That takes two steps, so that a caller can
// take the first for several rows: each ends in a chain of latencies, which the next row's work hides.
template <class V, class T>
class ScoreRow {
 public:
  // Raises the state's maximum to the row's, and so readies it to take the weighted values.
  CPU_OPS_INLINE void open(float* row, const AttentionTile& tile, const QueryRow& info, float* state) {
    const Index begin = max(info.begin - tile.start, 0);
    const Index end = min(info.end - tile.start, kTileTokens);
    row_ = row;
    state_ = state;
    begin_ = round_down(begin, V::kLanes);
    end_ = begin < end ? end : begin_;
    scale_ = tile.scoring.scale;
    if (begin >= end) return;
    if (tile.scoring.softcap > 0 || info.slope != 0 || info.mask || !(scale_ > 0)) adjust(tile, info);
    if (begin % V::kLanes != 0) hide_outside(begin_, begin, end);
    if (end % V::kLanes != 0) hide_outside(round_down(end, V::kLanes), begin, end);

    Floats largest = V::broadcast(-kInfinity);
    for_each_vector([&](Index i) CPU_OPS_INLINE_LAMBDA { largest = V::max(largest, V::load(row + i)); });
    if (const float score = V::reduce_max(largest) * scale_; score > state[kStateMax])
      raise(score, tile.shape.head_size);
  }

  // Leaves the weights as a left operand.
  CPU_OPS_INLINE void weigh() const {
    const Floats scale = V::broadcast(scale_);
    const Floats origin = V::broadcast(state_[kStateMax] == -kInfinity ? 0 : state_[kStateMax]);
    float* const row = row_;
    auto* const weights = reinterpret_cast<typename V::Left*>(row);
    Floats sum = {};
    for_each_vector([&](Index i) CPU_OPS_INLINE_LAMBDA {
      V::store_left(weights + i, exp<V>(V::load(row + i) * scale - origin));
      sum += V::load(weights + i);  // As rounded, so that the weights add up to 1.
    });
    state_[kStateSum] += V::reduce_sum(sum);
  }

 private:
  using Floats = typename V::Floats;

  template <class Use>
  CPU_OPS_INLINE void for_each_vector(Use use) const {
    for (Index i = begin_, end = end_; i < end; i += V::kLanes) use(i);
  }

  // Applies all that is more than a positive scale, and the scale with it.
  [[gnu::noinline]] void adjust(const AttentionTile& tile, const QueryRow& info) {
    const Scoring& scoring = tile.scoring;
    const Floats scale = V::broadcast(scoring.softcap > 0 ? scale_ / scoring.softcap : scale_);
    for_each_vector([&](Index i) CPU_OPS_INLINE_LAMBDA {
      Floats scores = V::load(row_ + i) * scale;
      if (scoring.softcap > 0) scores = tanh<V>(scores) * scoring.softcap;
      if (info.slope != 0) {
        const auto distance = lane_numbers<V>() + static_cast<std::int32_t>(tile.start + i - info.position);
        scores = V::fma(V::broadcast(info.slope), __builtin_convertvector(distance, Floats), scores);
      }
      if (info.mask) scores = apply_mask<V, T>(scores, scoring.mask, info.mask, tile.start + i, end_ - i);
      V::store(row_ + i, scores);
    });
    scale_ = 1;
  }

  // In the vector at `i`, lanes outside [begin, end) become -infinity, whatever stale slots made of them.
  CPU_OPS_INLINE void hide_outside(Index i, Index begin, Index end) const {
    const auto index = lane_numbers<V>() + static_cast<std::int32_t>(i);
    const auto seen = (index >= static_cast<std::int32_t>(begin)) & (index < static_cast<std::int32_t>(end));
    V::store(row_ + i, seen ? V::load(row_ + i) : V::broadcast(-kInfinity));
  }

  CPU_OPS_INLINE void raise(float largest, Index head_size) const {
    const float factor = rebase<V>(state_[kStateMax], largest);
    float* const values = state_ + kStateValues;
    for (Index d = 0; d < head_size; d += V::kLanes) V::store(values + d, V::load(values + d) * factor);
    state_[kStateSum] *= factor;
    state_[kStateMax] = largest;
  }

  float* row_;
  float* state_;
  Index begin_;
  Index end_;
  float scale_;  // What is yet to be applied.
};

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
