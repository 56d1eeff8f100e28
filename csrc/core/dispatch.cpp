#include "core/dispatch.h"

#include <utility>

#include "core/cpu.h"

namespace cpu_ops {

// The build writes isas.inc from the folders under isa/.
namespace isa {
#define CPU_OPS_ISA(name) extern const Isa name;
#include "isas.inc"
#undef CPU_OPS_ISA
}  // namespace isa

std::span<const Isa* const> built_isas() {
  static constexpr const Isa* kIsas[] = {
#define CPU_OPS_ISA(name) &isa::name,
#include "isas.inc"
#undef CPU_OPS_ISA
  };
  return kIsas;
}

std::vector<const Isa*> usable_isas(const Features& features) {
  std::vector<const Isa*> usable;
  for (const Isa* isa : built_isas()) {
    if (supports(features, isa->needs)) usable.push_back(isa);
  }
  // Intel's bfloat16 dots do fewer multiplies a cycle than its FMAs, so an ISA of them yields to its parent.
  if (features.is_intel && usable.size() > 2 && (usable[0]->needs.cpuid_7_1_eax & kX86Bf16) != 0)
    std::swap(usable[0], usable[1]);
  return usable;
}

}  // namespace cpu_ops
