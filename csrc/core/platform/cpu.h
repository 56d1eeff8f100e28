// What the CPU and the operating system report. Every decision takes these as arguments, so a test can invent a CPU.
#pragma once

#include <string>

#include "contract/features.h"
#include "contract/types.h"

namespace cpu_ops {

enum class Vendor : std::uint8_t { kOther, kAmd, kIntel, kArm, kApple, kIbm };

// Identifies a microarchitecture. On x86, the numbers are "cpu family" and "model" of /proc/cpuinfo. On ARM, the model
// is its "CPU part". On Power, the family is the oldest generation that has the CPU's instruction set.
struct CpuModel {
  Vendor vendor = Vendor::kOther;
  unsigned family = 0;
  unsigned model = 0;
};

// The bytes of data cache that one core has.
struct Caches {
  Index l1 = 0;
  Index l2 = 0;
};

CpuModel host_model();
Features host_features();

// The sizes as the system reports them. In a virtual machine they may be zero, or nonsense.
Caches reported_caches();
Caches caches_in_sysfs(const std::string& folder);

// Replaces each size that no real CPU has by a modest default. A wrong size costs speed, but never changes a result.
Caches plausible(Caches reported);

bool supports(const Features& has, const Features& needs);

}  // namespace cpu_ops
