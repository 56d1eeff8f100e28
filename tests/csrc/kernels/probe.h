// The operations of an ISA's vector type, one by one, as functions on arrays.
#pragma once

#include "contract/types.h"

namespace cpu_ops::test {

struct Conversions {
  // Any count: the last vector goes through load_some or store_some.
  void (*load)(const std::byte* from, Index count, float* to);
  void (*store)(const float* from, Index count, std::byte* to);

  // to[k * lanes + n] = rows[n * stride + k], for a line of each row.
  void (*columns)(const std::byte* rows, Index stride, float* to);
};

struct VectorProbe {
  Index lanes;
  bool fused;
  Conversions conversions[kDtypes];

  // On one vector.
  void (*broadcast)(float x, float* out);
  void (*fma)(const float* a, const float* b, const float* c, float* out);
  void (*max)(const float* a, const float* b, float* out);
  float (*reduce_max)(const float* x);
  float (*reduce_sum)(const float* x);
  void (*exp)(const float* x, float* out);
  void (*tanh)(const float* x, float* out);

  // On a byte for each lane. The loads of E4M3 and E5M2 are without their gain.
  void (*widen_bytes)(const std::byte* from, std::int32_t* out);
  void (*narrow_bytes)(const std::int32_t* x, std::byte* out);
  void (*byte_to_top)(const std::int32_t* x, int byte, std::int32_t* out);
  void (*load_float8[2])(const std::byte* from, float* out);

  // For units of 2, 4 and 8 bytes.
  void (*transpose[3])(const std::byte* rows, Index stride_bytes, std::byte* panel);
};

}  // namespace cpu_ops::test
