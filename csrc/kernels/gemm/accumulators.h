// A tile's sums, which stay in registers.
//
// An ISA gives its tile shapes as kTilePanels[rows - 1], the width in panels of its tile of so many rows. Its tiles are
// OuterSums, unless it has a template Sums<T, rows, panels> of its own, with the same members.
#pragma once

#include "kernels/simd/prefetch.h"
#include "kernels/simd/vector.h"

namespace cpu_ops {
namespace {

template <class V>
inline constexpr int kTileRows = sizeof V::kTilePanels / sizeof V::kTilePanels[0];

// The depth of a panel that one step of prefetching brings in.
template <class T>
inline constexpr int kPrefetchDepth = Prefetcher::kStepBytes / (kPanel * sizeof(T));

// Columns lie in lanes.
template <class V, int kRows, int kPanels>
struct VectorSums {
  using Floats = typename V::Floats;
  static constexpr int kPerPanel = kPanel / V::kLanes;
  static constexpr int kVectors = kPanels * kPerPanel;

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

  CPU_OPS_INLINE void store(float* to, Index stride) const {
    CPU_OPS_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      V::store(to + i / kVectors * stride + i % kVectors * V::kLanes, sums[i / kVectors][i % kVectors]);
    }
  }
};

// sums[r][v] = add(sums[r][v], left(r), right(v)). Of the two operands, the one with fewer vectors stays in registers
// while the other streams past it.
template <class Sum, int kRows, int kVectors, class Left, class Right, class Add>
CPU_OPS_INLINE void add_outer_product(Sum (&sums)[kRows][kVectors], Left left, Right right, Add add) {
  if constexpr (kRows >= kVectors) {
    decltype(right(0)) held[kVectors];
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) held[v] = right(v);
    CPU_OPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto passing = left(r);
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = add(sums[r][v], passing, held[v]);
    }
  } else {
    decltype(left(0)) held[kRows];
    CPU_OPS_UNROLL
    for (int r = 0; r < kRows; ++r) held[r] = left(r);
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto passing = right(v);
      CPU_OPS_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][v] = add(sums[r][v], held[r], passing);
    }
  }
}

// Each row's left operand is broadcast.
template <class V, class T, int kRows, int kPanels>
struct OuterSums : VectorSums<V, kRows, kPanels> {
  // The depth of one round of the inner loop: a multiple of kPrefetchDepth.
  static constexpr int kRound = kPrefetchDepth<T>;

  CPU_OPS_INLINE void load(const float* from, Index stride, bool accumulate) {
    OuterSums::VectorSums::load(from, stride, accumulate);
    if (accumulate) reorder();
  }

  CPU_OPS_INLINE void store(float* to, Index stride) {
    reorder();
    OuterSums::VectorSums::store(to, stride);
  }

  // kDepth is kRound or V::kPack.
  template <int kDepth>
  CPU_OPS_INLINE void add(const typename V::Left* left, Index left_stride, const T* right, Index right_stride) {
    CPU_OPS_UNROLL
    for (int k = 0; k < kDepth; k += V::kPack, left += V::kPack, right += V::kPack * kPanel) {
      add_outer_product(
          this->sums, [=](int r) CPU_OPS_INLINE_LAMBDA { return V::load_left(left + r * left_stride); },
          [=](int v) CPU_OPS_INLINE_LAMBDA {
            return V::template load_right<kRows * kPanels * kPerPanel>(right + v / kPerPanel * right_stride,
                                                                       v % kPerPanel);
          },
          [](auto sum, auto x, auto weights) CPU_OPS_INLINE_LAMBDA { return V::accumulate(sum, x, weights); });
    }
  }

 private:
  using OuterSums::VectorSums::kPerPanel;

  CPU_OPS_INLINE void reorder() {
    CPU_OPS_UNROLL
    for (int i = 0; i < kRows * kPanels; ++i) V::template reorder<T>(&this->sums[i / kPanels][i % kPanels * kPerPanel]);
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
