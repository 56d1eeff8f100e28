// Software prefetching, spread evenly over the running time of a kernel.
//
// A core can have only about two dozen cache misses in flight, so a burst of prefetches stalls it just as loads would.
// Memory time hides behind arithmetic only if the requests are spread over all of that arithmetic. So a kernel is told
// which memory its caller will need next, and requests a little of it in each iteration of its inner loop.
#pragma once

#include "contract/gemm.h"
#include "kernels/simd/base.h"

namespace cpu_ops {
namespace {

// The cache that a prefetch fills: 2 is L2, and 3 is L1. A non-temporal prefetch is no faster.
#if defined(__AVX512BF16__)
inline constexpr int kPrefetchLocality = 3;  // On Zen 5 this streams compressed and quantised weights 2% to 5% faster.
#else
inline constexpr int kPrefetchLocality = 2;
#endif

// The address is an integer because it may lie outside every object, where pointer arithmetic would be undefined.
CPU_OPS_INLINE void prefetch(std::uintptr_t address) {
  __builtin_prefetch(bit_cast<const void*>(address), 0, kPrefetchLocality);
}

// Prefetches a rectangle of memory, row by row, over a given number of calls to step().
//
// Each step requests two cache lines. With one stream they are neighbours. With two streams, one is in the first half
// of the rectangle and the other at the same place in the second half.
//
// A hot loop copies its Prefetcher to a local variable and back, so that the compiler keeps it in registers.
class Prefetcher {
 public:
  // The most that one step covers. With too few steps, the end of the rectangle is not prefetched.
  static constexpr Index kStepBytes = 2 * kCacheLine;

  // If `area` is empty, every step prefetches `idle`, which spares the hot loop a test. It should be an address that is
  // already in the cache. Null would not do, since prefetching an unmapped address costs a page walk.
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

  // A cheaper step(), with no branch. If the rectangle has several rows, every few of these need a turn_at_row_end().
  CPU_OPS_INLINE void step_along_row() {
    prefetch(at_);
    prefetch(at_ + second_);
    at_ += step_;
  }

  CPU_OPS_INLINE void step() {
    step_along_row();
    turn_at_row_end();
  }

  CPU_OPS_INLINE void turn_at_row_end() {
    if (__builtin_expect_with_probability(at_ >= row_end_, 1, 0.001)) {
      at_ = row_end_ + gap_;
      row_end_ += stride_;
    }
  }

 private:
  std::uintptr_t at_;       // The first address of the next step.
  std::uintptr_t row_end_;  // The end of the row that it is in.
  Index second_ = 0;        // The bytes from a step's first address to its second.
  Index step_ = 0;          // The bytes from one step to the next.
  Index stride_ = 0;        // The bytes from one row to the next.
  Index gap_ = 0;           // The bytes from the end of a row to the start of the next.
};

}  // namespace
}  // namespace cpu_ops
