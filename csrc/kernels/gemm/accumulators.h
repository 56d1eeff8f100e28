// The accumulators of a microkernel: the MR x NR block of C that it keeps in registers.
//
// An ISA lists its microkernels in the array kNrPanels. Entry MR - 1 is the largest NR, in panels, for that MR. So
// {4, 2, 1} means 1x64, 2x32 and 3x16. The entries must not increase.
//
// By default the microkernels use BroadcastAccumulators. An ISA with better ones defines a member template
// Accumulators<T, MR, panels> instead, with the same public members: kUnrollK, load(), add() and store().
#pragma once

#include "kernels/gemm/a_order.h"
#include "kernels/gemm/row_blocks.h"
#include "kernels/simd/prefetch.h"
#include "kernels/simd/vector.h"

namespace cpu_ops {
namespace {

template <class V>
inline constexpr int kMaxMr = sizeof V::kNrPanels / sizeof V::kNrPanels[0];

// The row blocks for V's float microkernels, and the order in which they read A.
template <class V>
using RowBlocksOf = RowBlocks<kMaxMr<V>, V::kRowMultiple>;

template <class V>
using AOrderOf = AOrder<typename V::PackedA, V::kInterleavesA ? V::kKMultiple : 0, RowBlocksOf<V>>;

// How many values of K of one panel fill one step of the Prefetcher.
template <class T>
inline constexpr int kKPerPrefetch = Prefetcher::kStepBytes / (kPanel * sizeof(T));

// Accumulators in the order of C itself: each register holds kLanes neighbouring columns of one row. They cover
// kWidth columns of each panel.
template <class V, int kMr, int kPanels, int kWidth = kPanel>
struct VectorAccumulators {
  using Floats = typename V::Floats;
  static constexpr int kColumns = kPanels * kWidth;     // NR.
  static constexpr int kPerPanel = kWidth / V::kLanes;  // The vectors in one row of one panel.
  static constexpr int kVectors = kPanels * kPerPanel;  // The vectors in one row of the block.

  Floats sums[kMr][kVectors];

  CPU_OPS_INLINE Floats& operator[](int i) { return sums[i / kVectors][i % kVectors]; }

  // For the quantised GEMM, a block of accumulators is a grid of row sets by column sets. of_rows() and of_columns()
  // take a value for each row or each column, and give it in every lane of a set that belongs to that row or column.
  static constexpr int kRowSets = kMr;
  static constexpr int kColumnSets = kVectors;
  CPU_OPS_INLINE Floats& at(int r, int j) { return sums[r][j]; }
  CPU_OPS_INLINE static Floats of_columns(const float* values, int j) { return V::load(values + j * V::kLanes); }
  CPU_OPS_INLINE static Floats of_rows(const float* values, int r) {
    if constexpr (kMr > 1 && requires { V::broadcast_from_four(values, r); }) return V::broadcast_from_four(values, r);
    return bit_cast<Floats>(read<std::uint32_t>(values + r) + typename V::Bits{});
  }

  // As load() and store(), where only the first `panels` panels exist.
  CPU_OPS_INLINE void load_panels(Rows<float> c, Index panels) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kMr * kVectors; ++i) {
      const int v = i / kMr;
      sums[i % kMr][v] = exists(v, panels) ? V::load(c.data + i % kMr * c.stride + v * V::kLanes) : Floats{};
    }
  }
  CPU_OPS_INLINE void store_panels(Rows<float> c, Index panels) const {
    CPU_OPS_UNROLL
    for (int i = 0; i < kMr * kVectors; ++i) {
      const int v = i / kMr;
      if (exists(v, panels)) V::store(c.data + i % kMr * c.stride + v * V::kLanes, sums[i % kMr][v]);
    }
  }
  static constexpr bool exists(int v, Index panels) { return v < kPerPanel || v / kPerPanel < panels; }

  // Starts from the block at `c` if `accumulate` is true, and from zeros otherwise.
  CPU_OPS_INLINE void load(const float* c, Index stride, bool accumulate) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kMr * kVectors; ++i) sums[i / kVectors][i % kVectors] = Floats{};
    if (!accumulate) return;
    CPU_OPS_UNROLL
    for (int i = 0; i < kMr * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] = V::load(c + i / kVectors * stride + i % kVectors * V::kLanes);
    }
  }

  CPU_OPS_INLINE void store(float* c, Index stride) const {
    CPU_OPS_UNROLL
    for (int i = 0; i < kMr * kVectors; ++i) {
      V::store(c + i / kVectors * stride + i % kVectors * V::kLanes, sums[i / kVectors][i % kVectors]);
    }
  }
};

// For a GEMM that adds to C in memory, one span at a time.
template <class V>
CPU_OPS_INLINE void clear_c(Rows<float> c, Index m, Index panels) {
  for (Index n = 0; n < panels * kPanel; n += kPanel) {
    for (Index r = 0; r < m; ++r) {
      CPU_OPS_UNROLL
      for (int i = 0; i < kPanel; i += V::kLanes) V::store(c.data + r * c.stride + n + i, typename V::Floats{});
    }
  }
}

// A rank-1 update: sums[r][v] = add(sums[r][v], load_a(r), load_b(v)) for every r and v.
//
// Each operand is loaded once. The side that has fewer vectors is held in registers, and the other is loaded one vector
// at a time. So beside the accumulators, this takes min(kRows, kVectors) + 1 registers.
template <class Sum, int kRows, int kVectors, class LoadA, class LoadB, class Add>
CPU_OPS_INLINE void add_outer_product(Sum (&sums)[kRows][kVectors], LoadA load_a, LoadB load_b, Add add) {
  if constexpr (kRows >= kVectors) {
    decltype(load_b(0)) b[kVectors];
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) b[v] = load_b(v);
    CPU_OPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const auto a = load_a(r);
      CPU_OPS_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][v] = add(sums[r][v], a, b[v]);
    }
  } else {
    decltype(load_a(0)) a[kRows];
    CPU_OPS_UNROLL
    for (int r = 0; r < kRows; ++r) a[r] = load_a(r);
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const auto b = load_b(v);
      CPU_OPS_UNROLL
      for (int r = 0; r < kRows; ++r) sums[r][v] = add(sums[r][v], a[r], b);
    }
  }
}

// The classic microkernel, which broadcasts an element of each row of A and multiplies it by vectors of B.
template <class V, class T, int kMr, int kPanels>
struct BroadcastAccumulators : VectorAccumulators<V, kMr, kPanels> {
  // How many values of K one call of add() takes, except in the remainder of K.
  static constexpr int kUnrollK = kKPerPrefetch<T>;

  CPU_OPS_INLINE void load(const float* c, Index stride, bool accumulate) {
    BroadcastAccumulators::VectorAccumulators::load(c, stride, accumulate);
    if (accumulate) permute_columns();
  }

  CPU_OPS_INLINE void store(float* c, Index stride) {
    permute_columns();
    BroadcastAccumulators::VectorAccumulators::store(c, stride);
  }

  // Adds the products of kCount values of K, which is either kUnrollK or V::kKMultiple. `a` is one of the blocks of
  // a_order.h, and `b_stride` is from one panel to the next.
  template <int kCount, class Block>
  CPU_OPS_INLINE void add(Block a, const T* b, Index b_stride) {
    CPU_OPS_UNROLL
    for (int k = 0; k < kCount; k += V::kKMultiple, a.advance(V::kKMultiple), b += V::kKMultiple * kPanel) {
      add_outer_product(
          this->sums, [=](int r) CPU_OPS_INLINE_LAMBDA { return V::load_a(a.at(r, 0)); },
          [=](int v) CPU_OPS_INLINE_LAMBDA {
            return V::template load_b<kMr * kPanels * kPerPanel>(b + v / kPerPanel * b_stride, v % kPerPanel);
          },
          [](auto sum, auto x, auto weights) CPU_OPS_INLINE_LAMBDA { return V::accumulate(sum, x, weights); });
    }
  }

 private:
  using BroadcastAccumulators::VectorAccumulators::kPerPanel;

  CPU_OPS_INLINE void permute_columns() {
    CPU_OPS_UNROLL
    for (int i = 0; i < kMr * kPanels; ++i) {
      V::template permute_columns<T>(&this->sums[i / kPanels][i % kPanels * kPerPanel]);
    }
  }
};

template <class V>
concept HasOwnAccumulators = requires { typename V::template Accumulators<BFloat16, 1, 1>; };

template <class V, class T, int kMr, int kPanels>
struct ChooseAccumulators : std::type_identity<BroadcastAccumulators<V, T, kMr, kPanels>> {};

template <HasOwnAccumulators V, class T, int kMr, int kPanels>
struct ChooseAccumulators<V, T, kMr, kPanels> : std::type_identity<typename V::template Accumulators<T, kMr, kPanels>> {
};

// The accumulators of V's microkernel of kMr rows and kPanels panels, for a B of type T.
template <class V, class T, int kMr, int kPanels>
using AccumulatorsOf = typename ChooseAccumulators<V, T, kMr, kPanels>::type;

}  // namespace
}  // namespace cpu_ops
