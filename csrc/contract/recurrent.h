// The kernels of recurrent layers, which keep a state of fixed size for each request in place of a KV cache.
//
// They run token by token, in prefill too, and a state holds exactly what the next token needs. So a token's result
// does not depend on where its prompt was cut into chunks.
#pragma once

#include "contract/types.h"

namespace cpu_ops {

inline constexpr Index kMaxConvWidth = 16;
inline constexpr Index kMaxKeySize = 512;

// Some channels of one request, in a causal convolution that treats each channel by itself:
//
//   out[t] = bias + the sum over i of weight[i] * x[t - (width - 1) + i]
struct ConvBlock {
  Rows<const std::byte> x;          // [tokens, channels]
  Rows<const std::byte> weight;     // [width, channels]
  const std::byte* bias = nullptr;  // [channels], or null.
  Rows<std::byte> state;            // [width - 1, channels]: the rows of x before the first. The kernel updates it.
  Rows<std::byte> out;
  Index tokens = 0;
  Index channels = 0;
  Index width = 0;
  bool silu = false;  // Whether SiLU follows.
};

// Mamba2 and the gated delta rule both keep a matrix S [key_size, value_size] for each head. For each token:
//
//   step  = softplus(time + time_bias)
//   decay = exp(step * decay_rate)
//   S     = decay * S + key (x) update        an outer product
//   out   = query * S
//
//   Mamba2            update = step * value, and skip * value is added to out. Its paper calls the key B, the query C,
//                     the value x, the time dt, the decay rate A and the skip D.
//   gated delta rule  update = beta_scale * sigmoid(beta) * (value - decay * key * S). The key is first scaled to
//                     length 1, and the query to length 1 / sqrt(key_size).
enum class ScanRule : std::uint8_t { kMamba2, kGatedDelta };
inline constexpr int kScanRules = 2;

// One head of one request.
struct ScanBlock {
  Rows<const std::byte> queries;  // [tokens, key_size]
  Rows<const std::byte> keys;     // [tokens, key_size]
  Rows<const std::byte> values;   // [tokens, value_size]
  Rows<const std::byte> times;    // [tokens, 1]
  Rows<const std::byte> betas;    // [tokens, 1]
  float time_bias = 0;
  float decay_rate = 0;  // At most 0.
  float skip = 0;
  float beta_scale = 1;
  float* state = nullptr;             // S. The order of its elements depends on the ISA.
  const float* next_state = nullptr;  // The state that the caller will need next, to be prefetched.
  Rows<std::byte> out;                // [tokens, value_size]
  Index tokens = 0;
  Index key_size = 0;  // An even number, and at most kMaxKeySize.
  Index value_size = 0;
};

struct RecurrentKernels {
  void (*convolve)(const ConvBlock&);
  void (*scan[kScanRules])(const ScanBlock&);
};

}  // namespace cpu_ops
