// NEON with SDOT: Graviton 2, Ampere Altra and Apple's M series. Only its int8 kernels differ from those of Neon.
#pragma once

#include "isa/neon_dotprod/strips.h"

namespace cpu_ops {
namespace {

// SDOT multiplies a quad of each of 4 columns by one lane of a register. So the four vectors of a strip are its four
// quads along K, and they meet the four lanes of 16 bytes of a row of A.
template <int kBits, int kMr>
struct SdotAccumulators : VectorAccumulators<Neon, kMr, 1, strip_kernel_columns(kMr)>,
                          StripOperands<kBits, kMr, /*kDepth=*/4> {
  static constexpr int kAStep = kStripK;
  using Scaled = typename SdotAccumulators::VectorAccumulators;

  template <class Block>
  CPU_OPS_INLINE void add(Block a, Rows<const std::byte> b, Prefetcher& ahead) {
    this->template add_strips<kMr>(
        b.data, ahead, [&](int k, int r) CPU_OPS_INLINE_LAMBDA { return read<uint8x16_t>(a.at(r, k)); },
        [&](int r, uint8x16_t row, int s, const Strip& strip) CPU_OPS_INLINE_LAMBDA {
          const auto& [q0, q1, q2, q3] = strip.vectors;
          asm volatile(
              "sdot %0.4s, %2.16b, %1.4b[0]\n\t"
              "sdot %0.4s, %3.16b, %1.4b[1]\n\t"
              "sdot %0.4s, %4.16b, %1.4b[2]\n\t"
              "sdot %0.4s, %5.16b, %1.4b[3]"
              : "+&w"(this->sums[r][s])
              : "w"(row), "w"(q0), "w"(q1), "w"(q2), "w"(q3));
        });
  }
};

struct NeonDotprod : Neon {
  static constexpr Features kNeeds = {.hwcap = kArmAsimd | kArmDotProduct};

  // Up to 16 rows, and never more than a panel. See strips.h.
  static constexpr int kInt8NrPanels[] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

  template <int kBits, int kMr, int kPanels>
  using Int8Accumulators = SdotAccumulators<kBits, kMr>;

  template <int kBits>
  CPU_OPS_INLINE static Floats dot_bytes(Floats sum, Bits a, Bits b) {
    asm volatile("sdot %0.4s, %2.16b, %1.16b" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
  }
};

}  // namespace
}  // namespace cpu_ops
