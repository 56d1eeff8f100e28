#include "isa/vsx/vector.h"
#include "kernels/table.h"

namespace cpu_ops::isa {

extern constinit const Isa vsx = make_isa<Vsx>("vsx");

}  // namespace cpu_ops::isa
