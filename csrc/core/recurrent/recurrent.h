// Runs the two parts of a recurrent layer over a batch. contract/recurrent.h says what they compute.
//
// Both check the batch before they write anything, and run in the context's workspace.
#pragma once

#include "core/attention/kv_cache.h"
#include "core/recurrent/batch.h"

namespace cpu_ops {

struct CausalConv {
  Dtype dtype = Dtype::kFloat32;
  Index channels = 0;
  Index width = 0;
  bool silu = false;
  const std::byte* weight = nullptr;  // [width, channels]
  const std::byte* bias = nullptr;    // [channels], or null.
  Rows<std::byte> state;              // [pages, (width - 1) * channels]
  Rows<const std::byte> x;            // [tokens, channels]
  std::byte* out = nullptr;           // [tokens, channels]
};

void causal_conv(const Context& context, const CausalConv& layer, const RecurrentBatch& batch);

struct Scan {
  ScanRule rule = ScanRule::kMamba2;
  Dtype dtype = Dtype::kFloat32;
  Index heads = 0;
  Index key_heads = 0;  // Each serves heads / key_heads neighbouring heads. Mamba2 calls them groups.
  Index key_size = 0;
  Index value_size = 0;
  const float* time_biases = nullptr;  // [heads]
  const float* decay_rates = nullptr;  // [heads]
  const float* skips = nullptr;        // [heads], for Mamba2.
  Rows<float> state;                   // [pages, heads * key_size * value_size]
  Heads<const std::byte> queries;      // [tokens, key_heads, key_size]
  Heads<const std::byte> keys;
  Heads<const std::byte> values;  // [tokens, heads, value_size]
  Heads<const std::byte> times;   // [tokens, heads, 1]
  Heads<const std::byte> betas;   // The same, for the gated delta rule.
  std::byte* out = nullptr;       // [tokens, heads, value_size]
  float beta_scale = 1;
};

inline const char* name_of(ScanRule rule) { return rule == ScanRule::kMamba2 ? "mamba2" : "gated_delta_rule"; }

void scan(const Context& context, const Scan& layer, const RecurrentBatch& batch);

}  // namespace cpu_ops
