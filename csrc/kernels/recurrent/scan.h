// The recurrences of Mamba2 and the gated delta rule. contract/recurrent.h defines them.
//
// The columns of S do not depend on each other. So S is cut into strips of two vectors, and stored strip by strip:
//
//   | [key_size][2 * kLanes] | [key_size][2 * kLanes] | ... | [key_size][the columns that are left] |
//
//   for each chunk of tokens      convert its keys and queries, and compute its decays
//     for each strip              at most 16 KiB for keys of 128, so it stays in L1
//       for each token
//         for each row            S = decay * S + key[row] * update;  out += query[row] * S
//
// A lane is a column, so nothing is added across lanes. Even and odd rows have sums of their own, which gives four
// independent chains of FMAs.
#pragma once

#include "contract/recurrent.h"
#include "kernels/simd/math.h"
#include "kernels/simd/prefetch.h"

namespace cpu_ops {
namespace {

// Some consecutive tokens, in float32.
template <class V, class T, ScanRule kRule>
struct ScanChunk {
  static constexpr Index kMaxTokens = kPanel;

  ScanChunk(const ScanBlock& block, Index first_token)
      : first(first_token),
        tokens(min(kMaxTokens, block.tokens - first_token)),
        stride(round_up(block.key_size, kPanel)) {
    const float query_length = 1 / __builtin_sqrtf(static_cast<float>(block.key_size));
    for (Index t = 0; t < tokens; ++t) {
      convert(row_of(block.keys, t), block.key_size, 1, keys + t * stride);
      convert(row_of(block.queries, t), block.key_size, query_length, queries + t * stride);
    }
    for (Index t = 0; t < tokens; t += V::kLanes) {
      const auto step = softplus<V>(gather(block.times, t) + block.time_bias);
      V::store(decays + t, exp<V>(step * block.decay_rate));
      V::store(gains + t, kRule == ScanRule::kMamba2 ? step : sigmoid<V>(gather(block.betas, t)) * block.beta_scale);
    }
  }

  [[nodiscard]] const T* row_of(Rows<const std::byte> rows, Index t) const {
    return as<T>(rows.data) + (first + t) * rows.stride;
  }

  Index first;
  Index tokens;
  Index stride;  // Of the keys and queries.
  alignas(kCacheLine) float decays[kMaxTokens];
  alignas(kCacheLine) float gains[kMaxTokens];  // The factor of the update.
  alignas(kCacheLine) float keys[kMaxTokens * kMaxKeySize];
  alignas(kCacheLine) float queries[kMaxTokens * kMaxKeySize];

 private:
  // One element for each of the tokens from `t` on.
  [[nodiscard]] typename V::Floats gather(Rows<const std::byte> column, Index t) const {
    T lanes[V::kLanes] = {};
    for (Index i = 0; i < min(V::kLanes, tokens - t); ++i) lanes[i] = *row_of(column, t + i);
    return V::load(lanes);
  }

  // The gated delta rule also scales the vector to `length`.
  static void convert(const T* from, Index size, float length, float* to) {
    constexpr float kEpsilon = 1e-6F;  // As in the models' own code.
    typename V::Floats squares = {};
    for (Index i = 0; i < size; i += V::kLanes) {
      const auto x = load_some<V>(from + i, size - i);
      if constexpr (kRule == ScanRule::kGatedDelta) squares = V::fma(x, x, squares);
      V::store(to + i, x);
    }
    if constexpr (kRule == ScanRule::kGatedDelta) {
      const float factor = length / __builtin_sqrtf(V::reduce_sum(squares) + kEpsilon);
      for (Index i = 0; i < size; i += V::kLanes) V::store(to + i, V::load(to + i) * factor);
    }
  }
};

// One strip of S. Unless kIsWhole, it is the last, and has fewer than kColumns columns.
template <class V, class T, ScanRule kRule, bool kIsWhole>
class ScanStrip {
 public:
  static constexpr int kVectors = 2;
  static constexpr Index kColumns = kVectors * V::kLanes;

  CPU_OPS_INLINE ScanStrip(const ScanBlock& block, Index column)
      : state_(block.state + column * block.key_size),
        rows_(block.key_size),
        column_(column),
        width_(block.value_size - column) {}

  // While it runs the chunk's last token, it prefetches the strip at `next`.
  CPU_OPS_INLINE void run(const ScanBlock& block, const ScanChunk<V, T, kRule>& chunk, const float* next) const {
    Sums recalled;  // key * S, which the delta rule needs before it can update S.
    if constexpr (kIsDelta) {
      // Decode waits for memory here, so the requests for the next strip are shared between both passes.
      for_each_vector([&](Index row, int chain, int v) CPU_OPS_INLINE_LAMBDA {
        if (chain == 0) prefetch_vector(next, row / 2, v);
        recalled.add(chain, v, chunk.keys[row], load(state_ + row * width(), v));
      });
    }
    for (Index t = 0; t < chunk.tokens; ++t) {
      Floats values[kVectors];
      Floats updates[kVectors];
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        values[v] = load(chunk.row_of(block.values, t) + column_, v);
        updates[v] = (kIsDelta ? values[v] - recalled.total(v) * chunk.decays[t] : values[v]) * chunk.gains[t];
      }
      const Sums out = t + 1 < chunk.tokens ? update<false>(chunk, t, updates, recalled, next)
                                            : update<true>(chunk, t, updates, recalled, next);
      T* const to = as<T>(block.out.data) + (chunk.first + t) * block.out.stride + column_;
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        store(to, v, kIsDelta ? out.total(v) : V::fma(V::broadcast(block.skip), values[v], out.total(v)));
      }
    }
  }

 private:
  using Floats = typename V::Floats;
  static constexpr bool kIsDelta = kRule == ScanRule::kGatedDelta;

  // A weighted sum of the rows of the strip.
  struct Sums {
    Floats chains[2][kVectors] = {};

    CPU_OPS_INLINE void add(int chain, int v, float weight, Floats row) {
      chains[chain][v] = V::fma(V::broadcast(weight), row, chains[chain][v]);
    }
    [[nodiscard]] CPU_OPS_INLINE Floats total(int v) const { return chains[0][v] + chains[1][v]; }
  };

  // Updates S for token `t`, and returns query * S. For the delta rule, the same pass computes the next token's
  // `recalled`, unless this token is the chunk's last.
  template <bool kIsLast>
  CPU_OPS_INLINE Sums update(const ScanChunk<V, T, kRule>& chunk, Index t, const Floats (&updates)[kVectors],
                             Sums& recalled, const float* next) const {
    const float* const key = chunk.keys + t * chunk.stride;
    const float* const next_key = key + chunk.stride;
    const float* const query = chunk.queries + t * chunk.stride;
    const Floats decay = V::broadcast(chunk.decays[t]);
    Sums out;
    recalled = {};
    for_each_row([&](Index row, int chain) CPU_OPS_INLINE_LAMBDA {
      // These are read before the stores to S, which the compiler must assume could change them.
      const Floats key_element = V::broadcast(key[row]);
      const float query_element = query[row];
      const float next_key_element = kIsDelta && !kIsLast ? next_key[row] : 0;
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (kIsLast && (!kIsDelta || chain == 0)) prefetch_vector(next, kIsDelta ? (rows_ + row) / 2 : row, v);
        const Floats element = V::fma(key_element, updates[v], decay * load(state_ + row * width(), v));
        store(state_ + row * width(), v, element);
        out.add(chain, v, query_element, element);
        if constexpr (kIsDelta && !kIsLast) recalled.add(chain, v, next_key_element, element);
      }
    });
    return out;
  }

  template <class Use>
  CPU_OPS_INLINE void for_each_row(Use use) const {
    for (Index row = 0; row < rows_; row += 2) {
      use(row, 0);
      use(row + 1, 1);
    }
  }

  template <class Use>
  CPU_OPS_INLINE void for_each_vector(Use use) const {
    for_each_row([&](Index row, int chain) CPU_OPS_INLINE_LAMBDA {
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) use(row, chain, v);
    });
  }

  // Vectors that are shorter than a cache line share one request.
  CPU_OPS_INLINE static void prefetch_vector(const float* strip, Index row, int v) {
    const Index offset = v * kBytes<Floats>;
    if (offset % kCacheLine == 0) prefetch(bit_cast<std::uintptr_t>(strip) + row * kColumns * kBytes<float> + offset);
  }

  [[nodiscard]] CPU_OPS_INLINE Index width() const { return kIsWhole ? kColumns : width_; }

  template <class Element>
  CPU_OPS_INLINE Floats load(const Element* row, int v) const {
    const Index count = width() - v * V::kLanes;
    return count > 0 ? load_some<V>(row + v * V::kLanes, count) : Floats{};
  }

  template <class Element>
  CPU_OPS_INLINE void store(Element* row, int v, Floats x) const {
    if (const Index count = width() - v * V::kLanes; count > 0) store_some<V>(row + v * V::kLanes, x, count);
  }

  float* state_;
  Index rows_;
  Index column_;
  Index width_;
};

template <class V, class T, ScanRule kRule>
void scan(const ScanBlock& block) {
  using Chunk = ScanChunk<V, T, kRule>;
  constexpr Index kColumns = ScanStrip<V, T, kRule, true>::kColumns;
  for (Index first = 0; first < block.tokens; first += Chunk::kMaxTokens) {
    const Chunk chunk(block, first);
    const float* const after_last = first + chunk.tokens < block.tokens ? block.state : block.next_state;
    for (Index column = 0; column < block.value_size; column += kColumns) {
      const Index end = column + kColumns;
      const float* const next = end < block.value_size ? block.state + end * block.key_size : after_last;
      if (end <= block.value_size) {
        ScanStrip<V, T, kRule, true>(block, column).run(block, chunk, next);
      } else {
        ScanStrip<V, T, kRule, false>(block, column).run(block, chunk, next);
      }
    }
  }
}

}  // namespace
}  // namespace cpu_ops
