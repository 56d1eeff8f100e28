// The table of kernels that an ISA exports. It is all that the core knows of that ISA.
#pragma once

#include "contract/attention.h"
#include "contract/features.h"
#include "contract/gemm.h"
#include "contract/recurrent.h"
#include "contract/rowwise.h"

namespace cpu_ops {

// Loops that only saturate the multipliers or the memory bus, so that benchmarks can measure the machine's limits.
// Each stores a result in `sink`, or the compiler would remove its work.
struct RooflineKernels {
  Index (*multiply_add)(Index rounds, float* sink);  // Returns the number of floating-point operations done.
  void (*read)(const std::byte* data, Index bytes, float* sink);
};

// The kernels for activations of one dtype.
struct Kernels {
  GemmKernels gemm;
  RowwiseKernels rowwise;
  AttentionKernels attention[kCacheFormats];
  RecurrentKernels recurrent;
  RooflineKernels roofline;
};

// Each weight format NAME has kernels of its own, which contract/formats/NAME.h declares as NAME::Kernels.
// formats.inc has a line CPU_OPS_FORMAT(NAME) for each. The build writes it from the table in csrc/CMakeLists.txt.
#define CPU_OPS_FORMAT(name) \
  namespace name {           \
  struct Kernels;            \
  }
#include "formats.inc"
#undef CPU_OPS_FORMAT

struct FormatKernels {
#define CPU_OPS_FORMAT(name) const cpu_ops::name::Kernels* name;
#include "formats.inc"
#undef CPU_OPS_FORMAT
};

struct Isa {
  const char* name;
  Features needs;
  Kernels kernels[kDtypes];
  FormatKernels formats;
};

}  // namespace cpu_ops
