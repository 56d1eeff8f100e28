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
  // On two vendors' CPUs, the bfloat16 instructions do fewer multiplications a cycle than float32 FMAs do. So an ISA
  // that is built on them comes second there. This is not in the tuning record, since ISAs differ in their rounding.
  const Features& best_needs = usable[0]->needs;
  const bool is_slow = (vendor == Vendor::kIntel && (best_needs.cpuid_7_1_eax & kX86Bf16) != 0) ||
                       (vendor == Vendor::kApple && (best_needs.hwcap2 & kArmBf16) != 0);
  if (is_slow && usable.size() > 2) std::swap(usable[0], usable[1]);
  return usable;
}

}  // namespace cpu_ops
