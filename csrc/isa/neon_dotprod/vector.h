// NEON with SDOT: Graviton 2, Ampere Altra and Apple's M series. Only its int8 kernels differ from those of Neon.
#pragma once

#include "isa/neon/vector.h"

namespace cpu_ops {
namespace {

struct NeonDotprod : Neon {
  static constexpr Features kNeeds = {.hwcap = kArmAsimd | kArmDotProduct};

  template <class Dot, quantized::Case kCase>
  static consteval auto quantized_tiles() {
    return quantized::LaneTiles<Dot, quantized::wide_rows<Dot>(kCase)>();
  }
};

}  // namespace
}  // namespace cpu_ops
