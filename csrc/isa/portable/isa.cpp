#include "isa/portable/vector.h"
#include "kernels/table.h"

namespace cpu_ops::isa {

extern constinit const Isa portable = make_isa<Portable>("portable");

}  // namespace cpu_ops::isa
