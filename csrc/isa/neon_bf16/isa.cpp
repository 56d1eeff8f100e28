#include "isa/neon_bf16/vector.h"
#include "kernels/table.h"

namespace cpu_ops::isa {

extern constinit const Isa neon_bf16 = make_isa<Neon, NeonBf16>("neon_bf16");

}  // namespace cpu_ops::isa
