// Chooses among the ISAs that the library was built with.
#pragma once

#include <span>
#include <vector>

#include "contract/isa.h"
#include "core/platform/cpu.h"

namespace cpu_ops {

// Every ISA of this architecture, best first.
std::span<const Isa* const> built_isas();

// The ISAs that a CPU can run, with the best for that CPU first. The last is always `portable`.
std::vector<const Isa*> usable_isas(const Features& features, Vendor vendor);

}  // namespace cpu_ops
