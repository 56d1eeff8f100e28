// A tile's sums, which stay in registers.
//
// An ISA gives its tile shapes as kTilePanels[rows - 1], the width in panels of its tile of so many rows. Its tiles are
// OuterSums, unless it has a template Sums<T, rows, panels> of its own, with the same four members.
#pragma once

#include "tiles/prefetch.h"
#include "tiles/vector.h"

namespace cpu_ops {
namespace {

template <class V>
inline constexpr int kTileRows = sizeof V::kTilePanels / sizeof V::kTilePanels[0];

// The depth of a panel that one step of prefetching brings in.
template <class T>
inline constexpr int kPrefetchDepth = Prefetcher::kStepBytes / (kPanel * sizeof(T));

// Columns lie in lanes, and each row's left operand is broadcast.
template <class V, class T, int kRows, int kPanels>
struct OuterSums {
  using Floats = typename V::Floats;
  using Left = typename V::Left;
  static constexpr int kPerPanel = kPanel / V::kLanes;
  static constexpr int kVectors = kPanels * kPerPanel;

  // The depth of one round of the inner loop: a multiple of kPrefetchDepth.
  static constexpr int kRound = kPrefetchDepth<T>;

  Floats sums[kRows][kVectors];

  // Zeros, unless `accumulate`.
  CPU_OPS_INLINE void load(const float* from, Index stride, bool accumulate) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Floats{};
    if (!accumulate) return;
    CPU_OPS_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] = V::load(from + i / kVectors * stride + i % kVectors * V::kLanes);
    }
  }

  // kDepth is kRound or V::kPack.
  template <int kDepth>
  CPU_OPS_INLINE void add(const Left* left, Index left_stride, const T* right, Index right_stride) {
    CPU_OPS_UNROLL
    for (int k = 0; k < kDepth; k += V::kPack, left += V::kPack, right += V::kPack * kPanel) {
      add_outer_product(left, left_stride, right, right_stride);
    }
  }

  CPU_OPS_INLINE void store(float* to, Index stride) const {
    CPU_OPS_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      V::store(to + i / kVectors * stride + i % kVectors * V::kLanes, sums[i / kVectors][i % kVectors]);
    }
  }

 private:
  CPU_OPS_INLINE static auto load_right(const T* right, Index stride, int v) {
    return V::template load_right<kRows * kVectors>(right + v / kPerPanel * stride +
                                                    v % kPerPanel * V::kLanes * V::kPack);
  }

  // Of the two operands, the one with fewer vectors stays in registers while the other streams past it.
  CPU_OPS_INLINE void add_outer_product(const Left* left, Index left_stride, const T* right, Index right_stride) {
    if constexpr (kRows >= kVectors) {
      decltype(load_right(right, 0, 0)) held[kVectors];
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) held[v] = load_right(right, right_stride, v);
      CPU_OPS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const auto passing = V::load_left(left + r * left_stride);
        CPU_OPS_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] = V::accumulate(sums[r][v], passing, held[v]);
      }
    } else {
      decltype(V::load_left(left)) held[kRows];
      CPU_OPS_UNROLL
      for (int r = 0; r < kRows; ++r) held[r] = V::load_left(left + r * left_stride);
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const auto passing = load_right(right, right_stride, v);
        CPU_OPS_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][v] = V::accumulate(sums[r][v], held[r], passing);
      }
    }
  }
};

template <class V>
concept HasOwnSums = requires { typename V::template Sums<BFloat16, 1, 1>; };

template <class V, class T, int kRows, int kPanels>
struct ChooseSums : std::type_identity<OuterSums<V, T, kRows, kPanels>> {};

template <HasOwnSums V, class T, int kRows, int kPanels>
struct ChooseSums<V, T, kRows, kPanels> : std::type_identity<typename V::template Sums<T, kRows, kPanels>> {};

template <class V, class T, int kRows, int kPanels>
using SumsOf = typename ChooseSums<V, T, kRows, kPanels>::type;

}  // namespace
}  // namespace cpu_ops
