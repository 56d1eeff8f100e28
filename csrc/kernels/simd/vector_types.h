// The vector types of one ISA, as the kernel tables take them.
#pragma once

#include <type_traits>

#include "contract/types.h"

namespace cpu_ops {
namespace {

// An ISA has up to three vector types. Each is the one before it, or derives from that one and needs all the CPU
// features that it needs.
template <class FmaVector, class BFloat16Vector, class Int8Vector>
struct VectorTypes {
  // Multiplies in float32, with FMA instructions.
  using Fma = FmaVector;

  // Multiplies activations of type T. It differs from Fma only for bfloat16, on an ISA with bfloat16 instructions.
  template <class T>
  using For = std::conditional_t<std::is_same_v<T, BFloat16>, BFloat16Vector, FmaVector>;

  // Multiplies int8 activations by integer weights.
  using Int8 = Int8Vector;
};

}  // namespace
}  // namespace cpu_ops
