#include "isa/avx2_vnni/vector.h"
#include "kernels/table.h"

namespace cpu_ops::isa {

extern constinit const Isa avx2_vnni = make_isa<Avx2, Avx2, Avx2Vnni>("avx2_vnni");

}  // namespace cpu_ops::isa
