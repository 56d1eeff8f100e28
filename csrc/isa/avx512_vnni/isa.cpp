#include "isa/avx512_vnni/vector.h"
#include "kernels/table.h"

namespace cpu_ops::isa {

extern constinit const Isa avx512_vnni = make_isa<Avx512, Avx512, Avx512Vnni>("avx512_vnni");

}  // namespace cpu_ops::isa
