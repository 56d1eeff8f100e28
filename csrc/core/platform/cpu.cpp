#include "core/platform/cpu.h"

#include <unistd.h>

#include <fstream>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__APPLE__)
#include <sys/sysctl.h>
#else
#include <sys/auxv.h>
#endif

namespace cpu_ops {

#if defined(__APPLE__)
namespace {

// The value of a sysctl, or 0 if the system does not know the name.
Index system_value(const char* name) {
  Index value = 0;
  std::size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

}  // namespace
#endif

CpuModel host_model() {
  CpuModel cpu;
#if defined(__x86_64__)
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  __cpuid(0, eax, ebx, ecx, edx);
  if (ebx == signature_AMD_ebx) cpu.vendor = Vendor::kAmd;
  if (ebx == signature_INTEL_ebx) cpu.vendor = Vendor::kIntel;
  __cpuid(1, eax, ebx, ecx, edx);
  cpu.family = (eax >> 8 & 0xf) + (eax >> 20 & 0xff);  // The base field and the extended one.
  cpu.model = (eax >> 4 & 0xf) | (eax >> 16 & 0xf) << 4;
#elif defined(__APPLE__)
  cpu.vendor = Vendor::kApple;
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_CPUID) == 0) return cpu;  // Without it, Linux does not let a program read MIDR.
  std::uint64_t midr = 0;
  asm volatile("mrs %0, midr_el1" : "=r"(midr));
  const std::uint64_t implementer = midr >> 24 & 0xff;
  if (implementer == 'A') cpu.vendor = Vendor::kArm;
  if (implementer == 'a') cpu.vendor = Vendor::kApple;
  cpu.model = midr >> 4 & 0xfff;
#elif defined(__powerpc64__)
  const std::uint64_t hwcap2 = getauxval(AT_HWCAP2);
  cpu.vendor = Vendor::kIbm;
  cpu.family = (hwcap2 & kPowerIsa31) != 0 ? 10 : (hwcap2 & kPowerIsa30) != 0 ? 9 : 8;
#endif
  return cpu;
}

Features host_features() {
  Features features;
#if defined(__x86_64__)
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  if (__get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0) features.cpuid_1_ecx = ecx;
  if (__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0) {
    features.cpuid_7_ebx = ebx;
    features.cpuid_7_ecx = ecx;
    if (eax >= 1 && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0) features.cpuid_7_1_eax = eax;
  }
  if ((features.cpuid_1_ecx & bit_OSXSAVE) != 0) {
    asm volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    features.xcr0 = eax;
  }
#elif defined(__APPLE__)
  const auto bit = [](const char* name, std::uint64_t value) { return system_value(name) != 0 ? value : 0; };
  features.hwcap = kArmAsimd | bit("hw.optional.arm.FEAT_DotProd", kArmDotProduct);
  features.hwcap2 = bit("hw.optional.arm.FEAT_BF16", kArmBf16) | bit("hw.optional.arm.FEAT_I8MM", kArmI8mm);
#else
  features.hwcap = getauxval(AT_HWCAP);
  features.hwcap2 = getauxval(AT_HWCAP2);
#endif
  return features;
}

Caches caches_in_sysfs(const std::string& folder) {
  Caches caches;
  for (int i = 0; i < 8; ++i) {
    const std::string entry = folder + "/index" + std::to_string(i);
    int level = 0;
    int kibibytes = 0;
    std::string type;
    std::ifstream(entry + "/level") >> level;
    std::ifstream(entry + "/size") >> kibibytes;
    std::ifstream(entry + "/type") >> type;
    if (type != "Instruction" && (level == 1 || level == 2))
      (level == 1 ? caches.l1 : caches.l2) = Index{kibibytes} * 1024;
  }
  return caches;
}

Caches reported_caches() {
#if defined(__APPLE__)
  const Index sharers = system_value("hw.perflevel0.cpusperl2");
  return {system_value("hw.perflevel0.l1dcachesize"),
          system_value("hw.perflevel0.l2cachesize") / (sharers > 0 ? sharers : 1)};
#else
  Caches caches = caches_in_sysfs("/sys/devices/system/cpu/cpu0/cache");
#if defined(_SC_LEVEL2_CACHE_SIZE)
  if (caches.l2 == 0) caches = {sysconf(_SC_LEVEL1_DCACHE_SIZE), sysconf(_SC_LEVEL2_CACHE_SIZE)};
#endif
  return caches;
#endif
}

Caches plausible(Caches reported) {
  constexpr Index kKiB = 1024;
  const auto within = [](Index size, Index low, Index high, Index fallback) {
    return size >= low * kKiB && size <= high * kKiB ? size : fallback * kKiB;
  };
  return {within(reported.l1, 16, 256, 32), within(reported.l2, 128, 4096, 512)};
}

bool supports(const Features& has, const Features& needs) {
  const auto all = [&](std::uint64_t Features::* word) { return (has.*word & needs.*word) == needs.*word; };
  return all(&Features::cpuid_1_ecx) && all(&Features::cpuid_7_ebx) && all(&Features::cpuid_7_ecx) &&
         all(&Features::cpuid_7_1_eax) && all(&Features::xcr0) && all(&Features::hwcap) && all(&Features::hwcap2);
}

}  // namespace cpu_ops
