#include "core/platform/dispatch.h"

#include <utility>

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

std::vector<const Isa*> usable_isas(const Features& features, Vendor vendor) {
  std::vector<const Isa*> usable;
  for (const Isa* isa : built_isas()) {
    if (supports(features, isa->needs)) usable.push_back(isa);
  }
  // On Intel CPUs, the bfloat16 dot product instruction does fewer multiplications a cycle than float32 FMAs do. So an
  // ISA that is built on it comes second there. This is not in the tuning record, since ISAs differ in their rounding.
  const bool best_uses_bf16_dots = (usable[0]->needs.cpuid_7_1_eax & kX86Bf16) != 0;
  if (vendor == Vendor::kIntel && best_uses_bf16_dots && usable.size() > 2) std::swap(usable[0], usable[1]);
  return usable;
}

}  // namespace cpu_ops
