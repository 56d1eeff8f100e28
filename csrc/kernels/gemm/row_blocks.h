// Splitting the M rows of a GEMM among calls of a microkernel.
#pragma once

#include "kernels/simd/base.h"

namespace cpu_ops {
namespace {

// Splits rows into the fewest blocks of at most kMaxRows, as evenly as possible. Every block starts at a multiple of
// kRowMultiple.
//
// With an MR of 6, 8 rows become 4 + 4 and not 6 + 2. A microkernel of 2 rows and the same NR would have too few
// independent accumulators to hide the latency of an FMA.
template <int kMaxRows, int kRowMultiple = 1>
class RowBlocks {
 public:
  // `m` must be at least 1.
  CPU_OPS_INLINE explicit RowBlocks(Index m)
      : m_(m),
        count_(ceil_div(m, kMaxRows)),
        base_size_(ceil_div(m, kRowMultiple) / count_),
        larger_blocks_(ceil_div(m, kRowMultiple) % count_) {}

  [[nodiscard]] CPU_OPS_INLINE Index count() const { return count_; }
  [[nodiscard]] CPU_OPS_INLINE Index first_row(Index block) const {
    return min(m_, (block * base_size_ + min(block, larger_blocks_)) * kRowMultiple);
  }

  // No block has more rows than the one before it. So an NR that suits block 0 suits them all.
  [[nodiscard]] CPU_OPS_INLINE Index rows(Index block) const { return first_row(block + 1) - first_row(block); }

  // The block that holds `row`.
  [[nodiscard]] CPU_OPS_INLINE Index block_of(Index row) const {
    const Index multiples = row / kRowMultiple;
    const bool is_in_larger = multiples < larger_blocks_ * (base_size_ + 1);
    return is_in_larger ? multiples / (base_size_ + 1) : (multiples - larger_blocks_) / base_size_;
  }

 private:
  Index m_;
  Index count_;
  Index base_size_;      // The size of a block, in multiples of kRowMultiple.
  Index larger_blocks_;  // This many blocks, at the start, have one multiple more.
};

}  // namespace
}  // namespace cpu_ops
