// The block of C to which the grouped microkernel adds each finished group, and the two places where it can be.
#pragma once

#include "kernels/simd/vector.h"

namespace cpu_ops::grouped {
namespace {

// In L1, since a group's own sums leave no registers for it. Only the first `panels` panels exist.
template <class V, int kMr, int kVectors>
class TotalsInMemory {
 public:
  using Floats = typename V::Floats;

  CPU_OPS_INLINE TotalsInMemory(Rows<float> c, Index panels) : c_(c), panels_(panels) {}

  // Calls update(v, total) for each vector of columns. total(r, f) then replaces row r's total t by f(t).
  template <class Update>
  CPU_OPS_INLINE void for_each_vector(Update update) const {
    constexpr int kPerPanel = kPanel / V::kLanes;
    float* rows[kMr];
    float* row = c_.data;
    CPU_OPS_UNROLL
    for (int r = 0; r < kMr; ++r, row += c_.stride) {
      // Hides the pointer from GCC, which would work out the address of every vector before the loop, and spill those.
      asm volatile("" : "+r"(row));
      rows[r] = row;
    }
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v > 0 && v % kPerPanel == 0 && v / kPerPanel == panels_) [[unlikely]]
        break;
      update(v, [&](int r, auto f)
                    CPU_OPS_INLINE_LAMBDA { V::store(rows[r] + v * V::kLanes, f(V::load(rows[r] + v * V::kLanes))); });
    }
  }

  CPU_OPS_INLINE void finish() const {}

 private:
  Rows<float> c_;
  Index panels_;
};

// In registers, from the start of a microkernel until finish().
template <class V, int kMr, int kVectors>
class TotalsInRegisters {
 public:
  using Floats = typename V::Floats;

  CPU_OPS_INLINE TotalsInRegisters(Rows<float> c, Index panels) : c_(c), vectors_(panels * kPanel / V::kLanes) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kMr * kVectors; ++i) totals_[i] = i / kMr < vectors_ ? V::load(address(i)) : Floats{};
  }

  template <class Update>
  CPU_OPS_INLINE void for_each_vector(Update update) {
    CPU_OPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      update(v, [&](int r, auto f) CPU_OPS_INLINE_LAMBDA { totals_[v * kMr + r] = f(totals_[v * kMr + r]); });
    }
  }

  CPU_OPS_INLINE void finish() const {
    CPU_OPS_UNROLL
    for (int i = 0; i < kMr * kVectors; ++i) {
      if (i / kMr < vectors_) V::store(address(i), totals_[i]);
    }
  }

 private:
  [[nodiscard]] CPU_OPS_INLINE float* address(int i) const {
    return c_.data + i % kMr * c_.stride + i / kMr * V::kLanes;
  }

  Rows<float> c_;
  Index vectors_;
  Floats totals_[kVectors * kMr];
};

}  // namespace
}  // namespace cpu_ops::grouped
