// Choosing among the ISAs that were built in.
#pragma once

#include <span>
#include <vector>

#include "contract/isa.h"

namespace cpu_ops {

// Every ISA of this architecture, best first.
std::span<const Isa* const> built_isas();

// Those of them that a CPU can run, best for it first. The last is always `portable`.
std::vector<const Isa*> usable_isas(const Features& features);

}  // namespace cpu_ops
