// The one table that an ISA exports.
#pragma once

#include "contract/attention.h"
#include "contract/compressed.h"
#include "contract/quantized.h"

namespace cpu_ops {

// The feature words of a CPU, as it or the system reports them. An ISA names the bits that it needs, so its
// probe is data, and no code built with its flags runs before it is chosen.
struct Features {
  std::uint64_t cpuid_1_ecx = 0;
  std::uint64_t cpuid_7_ebx = 0;
  std::uint64_t cpuid_7_ecx = 0;
  std::uint64_t cpuid_7_1_eax = 0;
  std::uint64_t xcr0 = 0;
  std::uint64_t hwcap = 0;  // Linux's AT_HWCAP and AT_HWCAP2. What macOS reports is put in the same terms.
  std::uint64_t hwcap2 = 0;
  bool is_intel = false;  // No ISA needs this. It bears on which is best.
};

// A bit of cpuid_7_1_eax.
inline constexpr std::uint64_t kX86Bf16 = 1U << 5;

// Bits of hwcap.
inline constexpr std::uint64_t kArmAsimd = 1U << 1;
inline constexpr std::uint64_t kArmDotProduct = 1U << 20;
inline constexpr std::uint64_t kPowerVsx = 1U << 7;

// Bits of hwcap2.
inline constexpr std::uint64_t kArmI8mm = 1U << 13;
inline constexpr std::uint64_t kArmBf16 = 1U << 14;
inline constexpr std::uint64_t kPowerMma = 1U << 17;
inline constexpr std::uint64_t kPowerIsa31 = 1U << 18;
inline constexpr std::uint64_t kPowerIsa30 = 1U << 23;

// Passes over a row of logits.
struct SamplingKernels {
  float (*max)(const std::byte* logits, Index count);

  // weights = exp((logits - max) * scale). Returns their sum.
  float (*weigh)(const std::byte* logits, Index count, float max, float scale, float* weights);
};

// Loops that do nothing but reach one limit of the machine. `sink` takes a result, so that the work stays.
struct RooflineKernels {
  Index (*multiply_add)(Index rounds, float* sink);  // Returns the operations done.
  void (*read)(const std::byte* data, Index bytes, float* sink);
};

struct Kernels {
  Index element_bytes;
  LinearKernels linear;
  QuantizedKernels decoding[kCodes];  // For float inputs.
  QuantizedKernels integer[2];        // For int8 inputs, and integer codes.
  AttentionKernels attention[kCacheFormats];
  SamplingKernels sampling;
  RooflineKernels roofline;
};

struct Isa {
  const char* name;
  Features needs;
  Kernels kernels[kDtypes];
  CompressedKernels compressed;
};

}  // namespace cpu_ops
