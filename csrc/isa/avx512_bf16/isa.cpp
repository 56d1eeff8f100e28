#include "isa/avx512_bf16/vector.h"
#include "kernels/table.h"

namespace cpu_ops::isa {

extern constinit const Isa avx512_bf16 = make_isa<Avx512, Avx512Bf16>("avx512_bf16");

}  // namespace cpu_ops::isa
