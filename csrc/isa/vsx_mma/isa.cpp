#include "isa/vsx_mma/vector.h"
#include "kernels/table.h"

namespace cpu_ops::isa {

extern constinit const Isa vsx_mma = make_isa<VsxMma, VsxMmaBf16>("vsx_mma");

}  // namespace cpu_ops::isa
