// Paced prefetching.
//
// A core has room for only a couple of dozen misses, so a burst of prefetches stalls it just as loads would.
// Memory time hides behind arithmetic only if the requests are spread over all of that arithmetic.
#pragma once

#include "contract/gemm.h"
#include "kernels/simd/base.h"

namespace cpu_ops {
namespace {

// Asks for a line to be brought into L2. The address is an integer, as it may lie outside every object.
CPU_OPS_INLINE void prefetch(std::uintptr_t address) { __builtin_prefetch(bit_cast<const void*>(address), 0, 2); }

// Walks a rectangle, row by row, in a given number of equal steps: as one stream, or as two halves side by side.
class Prefetcher {
 public:
  static constexpr Index kStepBytes = 2 * kCacheLine;  // At most.

  // With nothing to fetch it stays at `idle`, a line that is in the cache: an unmapped one costs a page walk.
  CPU_OPS_INLINE Prefetcher(const Prefetch& area, Index steps, const void* idle, int streams = 2)
      : at_(reinterpret_cast<std::uintptr_t>(idle)), row_end_(at_ + 1) {
    if (!area.data || area.rows == 0) return;
    const Index row_bytes = area.rows == 1 ? area.row_bytes / streams : area.row_bytes;
    const Index rows = ceil_div(area.rows, streams);
    const Index half = area.rows == 1 ? row_bytes : area.rows / 2 * area.stride_bytes;
    at_ = reinterpret_cast<std::uintptr_t>(area.data);
    row_end_ = at_ + row_bytes;
    second_ = streams == 1 ? kCacheLine : half;
    step_ = min(kStepBytes / streams, ceil_div(row_bytes * rows, max(steps, 1)));
    stride_ = area.stride_bytes;
    gap_ = stride_ - row_bytes;
  }

  CPU_OPS_INLINE void step() {
    prefetch(at_);
    prefetch(at_ + second_);
    at_ += step_;
    if (__builtin_expect_with_probability(at_ >= row_end_, 1, 0.001)) {
      at_ = row_end_ + gap_;
      row_end_ += stride_;
    }
  }

 private:
  std::uintptr_t at_;
  std::uintptr_t row_end_;
  Index second_ = 0;
  Index step_ = 0;
  Index stride_ = 0;
  Index gap_ = 0;
};

}  // namespace
}  // namespace cpu_ops
