#include "isa/avx512/vector.h"
#include "kernels/table.h"

namespace cpu_ops::isa {

extern constinit const Isa avx512 = make_isa<Avx512>("avx512");

}  // namespace cpu_ops::isa
