// Facts about the CPU. All that is decided from them takes them as input, so tests can make up any machine.
#pragma once

#include <string>

#include "contract/isa.h"

namespace cpu_ops {

// Bytes of data cache for one core.
struct Caches {
  Index l1 = 0;
  Index l2 = 0;
};

Features host_features();

// As the system reports them, which may be zero or nonsense.
Caches reported_caches();
Caches caches_in_sysfs(const std::string& folder);

// Replaces each size that no CPU has by a modest default. Cache sizes steer blocking, and never a result.
Caches plausible(Caches reported);

bool supports(const Features& has, const Features& needs);

}  // namespace cpu_ops
