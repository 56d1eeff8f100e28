// What the int8 microkernels of SDOT and of SMMLA share.
//
// Both can take many rows of A for few columns of B. That suits quantised weights, since unpacking a code and reading
// its scale are then paid once for up to 16 rows. So their shapes are 4x16, 8x8 and 16x4, each with 16 accumulators,
// and a panel's codes are stored in strips of four columns. These are 16 values of K:
//
//   int8   | strip 0: 4 vectors | strip 1 | strip 2 | strip 3 |                                    256 bytes
//   int4   | strip 0: vectors 0/2, 1/3 | strip 1 | strip 2 | strip 3 |    128 bytes, each low nibbles/high nibbles
#pragma once

#include "isa/neon/vector.h"
#include "kernels/formats/quantized/int8_accumulators.h"

namespace cpu_ops {
namespace {

inline constexpr int kStripColumns = 4;
inline constexpr int kStripK = 16;

// NR of the microkernel for `mr` rows.
constexpr int strip_kernel_columns(int mr) { return mr <= 4 ? 16 : mr <= 8 ? 8 : 4; }

// The codes of a strip, one in each byte.
struct Strip {
  uint8x16_t vectors[4];
};

// kDepth is how many values of K of one column an instruction takes.
template <int kBits, int kMr, int kDepth>
struct StripOperands : quantized::Int8Operands<Neon, kBits> {
  static constexpr quantized::CodeOrder kCodeOrder = {
      .unit_k = kStripK, .strip_columns = kStripColumns, .depth = kDepth};

  // An int4 code is stored with its sign, and is multiplied in the high nibble of a byte. One shift or one mask puts it
  // there, and there is no offset to take out of the sums.
  static constexpr int kCodeOffset = 0;
  static constexpr int kCodeShift = 8 - kBits;

  static constexpr int kUnrollK = quantized::kChunk;
  static constexpr int kKPerPrefetch = kUnrollK * strip_kernel_columns(kMr) / kPanel;
  static constexpr bool kHasSymmetricPath = true;

  // Beside 16 accumulators and a mask, 4x16 holds 4 + 4 operands, 8x8 holds 2 + 8, and 16x4 holds 2 + 4.
  static constexpr int kSpareRegisters = kMr <= 2 || kMr > 8 ? 8 : kMr <= 4 ? 6 : 4;

 protected:
  // The body of add(). For each 16 values of K, from `k` on, A is kAVectors vectors, of which load_a(k, i) returns
  // number i. multiply(i, vector, s, strip) adds its products with strip number s.
  //
  // The side that has fewer vectors is held in registers. The other is loaded two or four vectors at a time, so that
  // the compiler can pair the loads.
  template <int kAVectors, class LoadA, class Multiply>
  CPU_OPS_INLINE static void add_strips(const std::byte* codes, Prefetcher& ahead, LoadA load_a, Multiply multiply) {
    constexpr int kStrips = strip_kernel_columns(kMr) / kStripColumns;
    constexpr int kAHeld = kStrips == 4 ? kAVectors : 2;
    constexpr int kStripsHeld = kStrips == 4 ? 1 : kStrips;
    ahead.step_along_row();  // These microkernels are at most a panel wide, and so are their slices.
    CPU_OPS_UNROLL
    for (int k = 0; k < kUnrollK; k += kStripK, codes += 4 * kStripBytes) {
      uint8x16_t a[kAHeld];
      Strip strips[kStripsHeld];
      CPU_OPS_UNROLL
      for (int first_s = 0; first_s < kStrips; first_s += kStripsHeld) {
        CPU_OPS_UNROLL
        for (int s = 0; s < kStripsHeld; ++s) strips[s] = load_strip(codes + (first_s + s) * kStripBytes);
        CPU_OPS_UNROLL
        for (int first_i = 0; first_i < kAVectors; first_i += kAHeld) {
          const int count = min(kAHeld, kAVectors - first_i);
          CPU_OPS_UNROLL
          for (int i = 0; i < kAHeld; ++i) {
            if (first_s == 0 && i < count) a[i] = load_a(k, first_i + i);
          }
          CPU_OPS_UNROLL
          for (int i = 1; i < kAHeld; i += 2) {
            if (first_s == 0 && i < count) Neon::pair_up(a[i - 1], a[i]);
          }
          CPU_OPS_UNROLL
          for (int j = 0; j < kAHeld * kStripsHeld; ++j) {
            const int i = j % kAHeld;
            if (i < count) multiply(first_i + i, a[i], first_s + j / kAHeld, strips[j / kAHeld]);
          }
        }
      }
    }
  }

 private:
  static constexpr int kStripBytes = kStripColumns * kStripK * kBits / 8;

  CPU_OPS_INLINE static Strip load_strip(const std::byte* from) {
    Strip strip;
    CPU_OPS_UNROLL
    for (int i = 0; i < kStripBytes / kSubvectorBytes; i += 2) {
      strip.vectors[i] = read<uint8x16_t>(from + i * kSubvectorBytes);
      strip.vectors[i + 1] = read<uint8x16_t>(from + (i + 1) * kSubvectorBytes);
      Neon::pair_up(strip.vectors[i], strip.vectors[i + 1]);
    }
    if constexpr (kBits == 8) return strip;
    return {strip.vectors[0] << 4, strip.vectors[1] << 4, strip.vectors[0] & 0xf0, strip.vectors[1] & 0xf0};
  }
};

}  // namespace
}  // namespace cpu_ops
