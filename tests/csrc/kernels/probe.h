// A probe exposes each operation of an ISA's vector type as a function on arrays. That lets the conformance test call
// them, although it is compiled without the ISA's flags.
#pragma once

#include "contract/types.h"

namespace cpu_ops::test {

struct Conversions {
  // These convert any number of elements. A last, partial vector goes through load_some() or store_some().
  void (*load)(const std::byte* from, Index count, float* to);
  void (*store)(const float* from, Index count, std::byte* to);

  // Calls for_each_column(), so that to[k * lanes + n] = rows[n * stride + k] for 16 bytes of each row.
  void (*columns)(const std::byte* rows, Index stride, float* to);
};

struct VectorProbe {
  Index lanes;
  bool fused;
  Conversions conversions[kDtypes];

  // These work on one vector.
  void (*broadcast)(float x, float* out);
  void (*fma)(const float* a, const float* b, const float* c, float* out);
  void (*max)(const float* a, const float* b, float* out);
  float (*reduce_max)(const float* x);
  float (*reduce_sum)(const float* x);
  void (*exp)(const float* x, float* out);
  void (*tanh)(const float* x, float* out);

  // These work on one byte for each lane. load_float8 is for E4M3 and E5M2, and divides kLoadFactor out.
  void (*load_signed_bytes)(const std::byte* from, std::int32_t* out);
  void (*store_low_bytes)(const std::int32_t* x, std::byte* out);
  void (*byte_to_top)(const std::int32_t* x, int byte, std::int32_t* out);
  void (*load_float8[2])(const std::byte* from, float* out);

  // For items of 2, 4 and 8 bytes.
  void (*transpose[3])(const std::byte* rows, Index stride_bytes, std::byte* panel);
};

}  // namespace cpu_ops::test
