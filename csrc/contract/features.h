// The instruction set extensions that a CPU has, or that an ISA needs.
#pragma once

#include <cstdint>

namespace cpu_ops {

// Raw feature words, as CPUID or the operating system reports them. An ISA lists its needs as data, not as a function,
// so that no code compiled with its flags runs before the CPU is known to support it.
struct Features {
  std::uint64_t cpuid_1_ecx = 0;
  std::uint64_t cpuid_7_ebx = 0;
  std::uint64_t cpuid_7_ecx = 0;
  std::uint64_t cpuid_7_1_eax = 0;
  std::uint64_t xcr0 = 0;
  std::uint64_t hwcap = 0;  // Linux's AT_HWCAP and AT_HWCAP2. What macOS reports is translated to the same bits.
  std::uint64_t hwcap2 = 0;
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

}  // namespace cpu_ops
