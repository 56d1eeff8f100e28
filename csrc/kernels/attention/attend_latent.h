// Attention to a whole tile of a latent cache, with no packing. It is for ISAs that multiply pairs of bfloat16: those
// are so fast that, in decode, packing a tile would take a third of the time. It gives the bits of attend.h.
//
// A token's latent is a row of the cache, and both GEMMs read it there, for kPanel query rows at a time:
//
//   scores^T = latents * queries^T    The latents are A, which is row-major anyway. Only the queries are packed, as B.
//   states  += weights * latents      The latents are B. The pairs of two tokens are interleaved in registers.
#pragma once

#include "kernels/attention/softmax.h"
#include "kernels/gemm/pack.h"

namespace cpu_ops {
namespace {

template <class V>
class LatentRowBlock {
 public:
  static_assert(LoadsPairs<V> && V::kLanes == kPanel);

  // `panels` has the first latent of every kPanel tokens of the tile.
  LatentRowBlock(const AttentionTile& tile, const BFloat16* const* panels, Index first_row)
      : tile_(tile), panels_(panels), first_row_(first_row) {}

  void attend() {
    const std::byte* const queries = tile_.queries.data + first_row_ * tile_.queries.stride * kBytes<BFloat16>;
    pack_b<V, BFloat16>({queries, tile_.queries.stride, 1}, kPanel, kHeadSize, {as_writable_bytes(queries_), 0}, {});
    for (Index panel = 0; panel < kPanels; ++panel) multiply_keys(panel);

    ScoreRow<V, BFloat16> softmax[kPanel];
    for (Index r = 0; r < kPanel; ++r)
      softmax[r].update_max(scores_[r], tile_, tile_.row_info[first_row_ + r], state(r));
    for (auto& row : softmax) row.exponentiate();

    for (Index column = 0; column < kValueSize; column += kNr) {
      for (Index row = 0; row < kPanel; row += kMr) multiply_values(row, column);
    }
  }

 private:
  using Floats = typename V::Floats;

  // With a constant stride, the latents of a whole panel of tokens are reached from one register.
  static constexpr Index kHeadSize = kUsualLatent.head_size;
  static constexpr Index kValueSize = value_size(kUsualLatent);
  static constexpr Index kPanels = kTileTokens / kPanel;

  // The second GEMM has 16 accumulators, and each pair that it interleaves serves 8 rows.
  static constexpr int kMr = 8;
  static constexpr int kNr = 2 * kPanel;

  [[nodiscard]] float* state(Index row) const { return tile_.states.data + (first_row_ + row) * tile_.states.stride; }

  // The address of this row block's share of one panel of the next tile, and the bytes that it covers at each step.
  struct Ahead {
    std::uintptr_t address;
    Index step;
  };

  [[nodiscard]] Ahead share_of_next_tile(Index panel) const {
    const Index blocks = tile_.rows / kPanel;
    const Index row_bytes = kHeadSize * kBytes<BFloat16>;
    Index token = panel * kPanel;
    for (Index i = 0; i < tile_.next->count; token -= tile_.next->at[i++].count) {
      if (const Segment& segment = tile_.next->at[i]; token < segment.count) {
        const Index offset = (segment.offset + token) * row_bytes + first_row_ * row_bytes / blocks;
        return {bit_cast<std::uintptr_t>(segment.block) + offset, ceil_div(kCacheLine, blocks)};
      }
    }
    return {bit_cast<std::uintptr_t>(&queries_[0]), 0};
  }

  // The scores of kPanel tokens. Each token has an accumulator, in which each lane is a query row.
  [[gnu::noinline]] void multiply_keys(Index panel) {
    const BFloat16* const latents = panels_[panel];
    Ahead ahead = share_of_next_tile(panel);
    Floats sums[kPanel] = {};
    for (Index k = 0; k < kHeadSize; k += 2, ahead.address += ahead.step) {
      prefetch(ahead.address);
      const auto queries = V::template load_b<kPanel>(queries_ + k * kPanel, 0);
      CPU_OPS_UNROLL
      for (int t = 0; t < kPanel; ++t)
        sums[t] = V::accumulate(sums[t], queries, V::load_a(latents + t * kHeadSize + k));
    }

    alignas(kCacheLine) float by_token[kPanel][kPanel];
    CPU_OPS_UNROLL
    for (int t = 0; t < kPanel; ++t) V::store(by_token[t], sums[t]);
    CPU_OPS_UNROLL
    for (int row = 0; row < kPanel; row += 4) {
      V::for_each_column(&by_token[0][row], kPanel, [&](int i, Floats scores) CPU_OPS_INLINE_LAMBDA {
        V::store(scores_[row + i] + panel * kPanel, scores);
      });
    }
  }

  [[gnu::noinline]] void multiply_values(Index row, Index column) {
    float* const c = state(row) + kStateValues + column;
    VectorAccumulators<V, kMr, kNr / kPanel> acc;
    acc.load(c, tile_.states.stride, true);
    for (Index panel = 0; panel < kPanels; ++panel) {
      const BFloat16* latents = panels_[panel] + column;
      const BFloat16* const weights = reinterpret_cast<const BFloat16*>(scores_[row]) + panel * kPanel;
      CPU_OPS_UNROLL
      for (int t = 0; t < kPanel; t += 2, latents += 2 * kHeadSize) {
        add_outer_product(
            acc.sums, [&](int r) CPU_OPS_INLINE_LAMBDA { return V::load_a(weights + r * 2 * kScoreStride + t); },
            [&](int v) CPU_OPS_INLINE_LAMBDA { return V::load_pairs(latents + v * kPanel, kHeadSize); },
            [](Floats sum, auto a, auto b) CPU_OPS_INLINE_LAMBDA { return V::accumulate(sum, a, b); });
      }
    }
    acc.store(c, tile_.states.stride);
  }

  static constexpr Index kScoreStride = kTileTokens + kPanel;

  const AttentionTile& tile_;
  const BFloat16* const* panels_;
  Index first_row_;
  alignas(kCacheLine) BFloat16 queries_[kHeadSize * kPanel];
  alignas(kCacheLine) float scores_[kPanel][kScoreStride];  // The softmax overwrites each row with its weights.
};

template <class V>
void attend_latent(const AttentionTile& tile) {
  const BFloat16* panels[kTileTokens / kPanel];
  for (Index i = 0; i < tile.segments->count; ++i) {
    const Segment& segment = tile.segments->at[i];
    for (Index token = 0; token < segment.count; token += kPanel) {
      panels[(segment.start - tile.start + token) / kPanel] =
          as<BFloat16>(segment.block) + (segment.offset + token) * kUsualLatent.head_size;
    }
  }
  for (Index row = 0; row < tile.rows; row += kPanel) LatentRowBlock<V>(tile, panels, row).attend();
}

}  // namespace
}  // namespace cpu_ops
