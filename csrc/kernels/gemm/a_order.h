// The two orders in which packed A is stored.
//
// Row-major is the default. It suits a microkernel that broadcasts one element of A at a time.
//
// A matrix instruction takes several rows of A in one register. If A is interleaved, that register is a single load.
// Each row block of MR rows is then stored as a panel of B is, as [K / step][MR][step]. With MR = 3 and a step of 2:
//
//   | r0: k0 k1 | r1: k0 k1 | r2: k0 k1 | r0: k2 k3 | r1: k2 k3 | r2: k2 k3 | ...
//
// A block starts where its first row would in row-major order. It has no padding rows, so a load that takes more rows
// than the block has left gets some of the next step, or of kASlackBytes. Their sums are never stored.
#pragma once

#include "contract/gemm.h"
#include "kernels/simd/base.h"

namespace cpu_ops {
namespace {

// A microkernel reads its rows through one of these two. at() is relative to a position along K, which advance() moves.

template <class Element>
struct RowMajorBlock {
  static constexpr bool kIsInterleaved = false;
  const Element* data;
  Index stride;

  [[nodiscard]] CPU_OPS_INLINE const Element* at(Index row, Index k) const { return data + row * stride + k; }
  CPU_OPS_INLINE void advance(Index k) { data += k; }
};

// Its position must stay a multiple of kStep.
template <class Element, int kStep, int kMr>
struct InterleavedBlock {
  static constexpr bool kIsInterleaved = true;
  const Element* data;

  [[nodiscard]] CPU_OPS_INLINE const Element* at(Index row, Index k) const {
    return data + (k / kStep * kMr + row) * kStep + k % kStep;
  }
  CPU_OPS_INLINE void advance(Index k) { data += k * kMr; }
};

// A kStep of 0 means row-major. Blocks is the RowBlocks of the GEMM that will read A.
template <class Element, int kStep, class Blocks>
struct AOrder {
  // The kMr rows from `row` on. `a` and `a_k` are as in Gemm.
  template <int kMr>
  CPU_OPS_INLINE static auto block(Rows<const std::byte> a, Index a_k, Index row) {
    const Element* const first = as<Element>(a.data) + row * a.stride;
    if constexpr (kStep == 0) {
      return RowMajorBlock<Element>{first, a.stride};
    } else {
      return InterleavedBlock<Element, kStep, kMr>{first - a_k + a_k * kMr};
    }
  }

  // Writes row `row` of an A that has `m` rows.
  class RowWriter {
   public:
    CPU_OPS_INLINE RowWriter(Rows<std::byte> a, Index m, Index row) : first_(as<Element>(a.data) + row * a.stride) {
      if constexpr (kStep > 0) {
        const Blocks blocks(m);
        const Index block = blocks.block_of(row);
        first_ -= (row - blocks.first_row(block)) * (a.stride - kStep);
        mr_ = blocks.rows(block);
      }
    }

    // Calls fill(to), which must write kCount consecutive values at `to`, and makes those the row's values from `k` on.
    // `k` must be a multiple of kCount.
    template <int kCount, class Fill>
    CPU_OPS_INLINE void write(Index k, Fill fill) const {
      if constexpr (kStep == 0) {
        fill(first_ + k);
      } else if constexpr (kCount < kStep) {
        fill(first_ + (k & -kStep) * mr_ + (k & (kStep - 1)));
      } else {
        Element values[kCount];
        fill(values);
        CPU_OPS_UNROLL
        for (int i = 0; i < kCount; i += kStep) copy(first_ + (k + i) * mr_, values + i, kStep);
      }
    }

   private:
    Element* first_;
    Index mr_ = 1;  // The rows in this row's block.
  };
};

}  // namespace
}  // namespace cpu_ops
