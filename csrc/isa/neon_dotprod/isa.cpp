#include "isa/neon_dotprod/vector.h"
#include "kernels/table.h"

namespace cpu_ops::isa {

extern constinit const Isa neon_dotprod = make_isa<Neon, Neon, NeonDotprod>("neon_dotprod");

}  // namespace cpu_ops::isa
