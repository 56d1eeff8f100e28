#include "core/dispatch.h"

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
  return usable;
}

}  // namespace cpu_ops
