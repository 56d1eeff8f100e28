// The online softmax: turning a tile's scores into softmax weights, and merging and normalising the rows' states.
// contract/attention.h describes a state. A softmax weight is exp(score - max), not yet divided by the sum.
#pragma once

#include "contract/attention.h"
#include "kernels/simd/math.h"

namespace cpu_ops {
namespace {

// Returns exp(from - to), by which a state's sums must be multiplied when its maximum rises from `from` to `to`. Equal
// maxima give exactly 1. That includes two empty states, for which -infinity minus -infinity would be NaN.
template <class V>
CPU_OPS_INLINE float rescale_factor(float from, float to) {
  return from == to ? 1 : exp<V>(V::broadcast(from - to))[0];
}

// Applies a row's mask to the scores of up to `count` tokens, from `token` on. A float mask is added to them. A boolean
// mask sets them to -infinity where it is false.
template <class V, class T>
CPU_OPS_INLINE typename V::Floats apply_mask(typename V::Floats scores, MaskKind kind, const std::byte* mask,
                                             Index token, Index count) {
  if (kind == MaskKind::kFloat32) return scores + load_some<V>(as<float>(mask) + token, count);
  if (kind == MaskKind::kQueryDtype) return scores + load_some<V>(as<T>(mask) + token, count);
  Lanes<std::int8_t, V::kLanes> keep = {};
  count >= V::kLanes ? __builtin_memcpy(&keep, mask + token, V::kLanes) : __builtin_memcpy(&keep, mask + token, count);
  return __builtin_convertvector(keep, typename V::Ints) != 0 ? scores : V::broadcast(-kInfinity);
}

// Turns one row's dot products with the keys of a tile into softmax weights, in place.
//
// That takes two calls, update_max() and then exponentiate(). Each ends in a reduction across lanes, which is a chain
// of dependent instructions. The caller makes the first call for all its rows before the second, so that the CPU can
// overlap one row's reduction with the next row's loop.
template <class V, class T>
class ScoreRow {
 public:
  // Finds the row's largest score in this tile. If that exceeds the state's maximum, it rescales the state to it.
  CPU_OPS_INLINE void update_max(float* row, const AttentionTile& tile, const QueryRow& info, float* state) {
    const Index begin = max(info.begin - tile.start, 0);
    const Index end = min(info.end - tile.start, kTileTokens);
    row_ = row;
    state_ = state;
    begin_ = round_down(begin, V::kLanes);
    end_ = begin < end ? end : begin_;
    scale_ = tile.scoring.scale;
    if (begin >= end) return;
    // A positive scale does not change which score is largest, so in the usual case it can wait for exponentiate().
    if (tile.scoring.softcap > 0 || info.slope != 0 || info.mask || !(scale_ > 0)) apply_scoring(tile, info);
    if (begin % V::kLanes != 0) mask_outside(begin_, begin, end);
    if (end % V::kLanes != 0) mask_outside(round_down(end, V::kLanes), begin, end);

    Floats largest = V::broadcast(-kInfinity);
    for_each_vector([&](Index i) CPU_OPS_INLINE_LAMBDA { largest = V::max(largest, V::load(row + i)); });
    if (const float score = V::reduce_max(largest) * scale_; score > state[kStateMax])
      rescale_state(score, tile.shape.head_size);
  }

  // Overwrites the row with its softmax weights, as packed A for the second GEMM, and adds them to the state's sum.
  CPU_OPS_INLINE void exponentiate() const {
    const Floats scale = V::broadcast(scale_);
    // If every score so far is masked, subtracting their maximum of -infinity would give NaN.
    const Floats max_score = V::broadcast(state_[kStateMax] == -kInfinity ? 0 : state_[kStateMax]);
    float* const row = row_;
    auto* const weights = reinterpret_cast<typename V::PackedA*>(row);
    Floats sum = {};
    for_each_vector([&](Index i) CPU_OPS_INLINE_LAMBDA {
      V::store_a(weights + i, exp<V>(V::load(row + i) * scale - max_score));
      // Storing may have rounded the weights. Summing the rounded ones makes the normalised weights add up to 1.
      sum += V::load(weights + i);
    });
    state_[kStateSum] += V::reduce_sum(sum);
  }

 private:
  using Floats = typename V::Floats;

  template <class Use>
  CPU_OPS_INLINE void for_each_vector(Use use) const {
    for (Index i = begin_, end = end_; i < end; i += V::kLanes) use(i);
  }

  // The slow path, which applies the scale, the soft cap, ALiBi and the mask to the row, in that order.
  [[gnu::noinline]] void apply_scoring(const AttentionTile& tile, const QueryRow& info) {
    const Scoring& scoring = tile.scoring;
    const Floats scale = V::broadcast(scoring.softcap > 0 ? scale_ / scoring.softcap : scale_);
    for_each_vector([&](Index i) CPU_OPS_INLINE_LAMBDA {
      Floats scores = V::load(row_ + i) * scale;
      if (scoring.softcap > 0) scores = tanh<V>(scores) * scoring.softcap;
      if (info.slope != 0) {
        const auto distance = lane_numbers<V>() + static_cast<std::int32_t>(tile.start + i - info.position);
        scores = V::fma(V::broadcast(info.slope), __builtin_convertvector(distance, Floats), scores);
      }
      if (info.mask) scores = apply_mask<V, T>(scores, scoring.mask, info.mask, tile.mask_start + i, end_ - i);
      V::store(row_ + i, scores);
    });
    scale_ = 1;
  }

  // Sets the lanes of the vector at `i` that are outside [begin, end) to -infinity. It replaces them, and does not add
  // to them, because unused slots of the cache may have made them NaN.
  CPU_OPS_INLINE void mask_outside(Index i, Index begin, Index end) const {
    const auto index = lane_numbers<V>() + static_cast<std::int32_t>(i);
    const auto seen = (index >= static_cast<std::int32_t>(begin)) & (index < static_cast<std::int32_t>(end));
    V::store(row_ + i, seen ? V::load(row_ + i) : V::broadcast(-kInfinity));
  }

  // Makes `largest` the state's maximum, and scales its sums to match.
  CPU_OPS_INLINE void rescale_state(float largest, Index head_size) const {
    if (state_[kStateMax] == -kInfinity) {  // Its sums are still zeros.
      state_[kStateMax] = largest;
      return;
    }
    const float factor = rescale_factor<V>(state_[kStateMax], largest);
    float* const values = state_ + kStateValues;
    for (Index d = 0; d < head_size; d += V::kLanes) V::store(values + d, V::load(values + d) * factor);
    state_[kStateSum] *= factor;
    state_[kStateMax] = largest;
  }

  float* row_;
  float* state_;
  Index begin_;  // The row's first token within the tile, rounded down to a whole vector.
  Index end_;
  float scale_;  // The scale that has not been applied to the row yet.
};

// If either state is empty, the result has exactly the values of the other.
template <class V>
void merge(float* state, const float* later, Index head_size) {
  const float largest = later[kStateMax] > state[kStateMax] ? later[kStateMax] : state[kStateMax];
  const float a = rescale_factor<V>(state[kStateMax], largest);
  const float b = rescale_factor<V>(later[kStateMax], largest);
  state[kStateMax] = largest;
  state[kStateSum] = state[kStateSum] * a + later[kStateSum] * b;
  for (Index i = kStateValues; i < kStateValues + head_size; i += V::kLanes) {
    V::store(state + i, V::load(state + i) * a + V::load(later + i) * b);
  }
}

// A row that attended to no token gives zeros.
template <class V, class T>
void normalize(const float* state, float sink, float value_scale, Index head_size, std::byte* out) {
  const float largest = sink > state[kStateMax] ? sink : state[kStateMax];
  const float factor = rescale_factor<V>(state[kStateMax], largest);
  const float total = state[kStateSum] * factor + (sink == -kInfinity ? 0 : rescale_factor<V>(sink, largest));
  const float scale = total == 0 ? 0 : factor / total * value_scale;
  for (Index d = 0; d < head_size; d += V::kLanes) {
    // Adding 0 turns -0 into +0. A merge with an empty state can change the sign of a zero, and the output must not
    // depend on whether there was such a merge.
    store_some<V>(as<T>(out) + d, V::load(state + kStateValues + d) * scale + 0.0F, head_size - d);
  }
}

}  // namespace
}  // namespace cpu_ops
