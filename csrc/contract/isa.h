// The one table that an ISA exports.
#pragma once

#include "contract/attention.h"
#include "contract/linear.h"

namespace cpu_ops {

// The feature words of a CPU, as it or the system reports them. An ISA names the bits that it needs, so its
// probe is data, and no code built with its flags runs before it is chosen.
struct Features {
  std::uint64_t cpuid_1_ecx = 0;
  std::uint64_t cpuid_7_ebx = 0;
  std::uint64_t xcr0 = 0;
};

// Passes over a row of logits.
struct SamplingKernels {
  float (*max)(const std::byte* logits, Index count);

  // weights = exp((logits - max) * scale). Returns their sum.
  float (*weigh)(const std::byte* logits, Index count, float max, float scale, float* weights);
};

struct Kernels {
  Index element_bytes;
  LinearKernels linear;
  AttentionKernels attention;
  SamplingKernels sampling;
};

// Loops that do nothing but reach one limit of the machine.
struct RooflineKernels {
  // Returns the operations done. `sink` takes a result, so that the work is not optimised away.
  Index (*multiply_add)(Index rounds, float* sink);
  void (*read)(const std::byte* data, Index bytes, float* sink);
};

struct Isa {
  const char* name;
  Features needs;
  Kernels kernels[kDtypes];
  RooflineKernels roofline;
};

}  // namespace cpu_ops
