#include "isa/avx2/vector.h"
#include "kernels/table.h"

namespace cpu_ops::isa {

extern constinit const Isa avx2 = make_isa<Avx2>("avx2");

}  // namespace cpu_ops::isa
