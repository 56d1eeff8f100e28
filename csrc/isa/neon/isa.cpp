#include "isa/neon/vector.h"
#include "kernels/table.h"

namespace cpu_ops::isa {

extern constinit const Isa neon = make_isa<Neon>("neon");

}  // namespace cpu_ops::isa
