// Adds LoRA adapters to the result of a linear layer, for a batch in which each token has its own adapter or none:
//
//   y[t] += (x[t] * a[i]^T) * b[i]^T, where i = adapters[t]
//
// The product in brackets is rounded to the dtype. Both products run on the GEMM of linear layers, so a token's result
// does not depend on the other tokens. The adapters are read in their plain layout, since a server swaps them at any
// time.
#pragma once

#include <span>

#include "core/context.h"

namespace cpu_ops {

// One matrix for each adapter.
struct AdapterStack {
  Matrix first;
  Index stride = 0;  // From one adapter to the next.
};

struct Lora {
  Dtype dtype = Dtype::kFloat32;
  Index adapter_count = 0;
  Index k = 0;
  Index rank = 0;
  Index n = 0;
  AdapterStack a;                   // [rank, k]. Without it, x is the product in brackets, and k is the rank.
  AdapterStack b;                   // [n, rank]
  std::span<const Index> adapters;  // [tokens]. A token with -1 is left as it is.
  Rows<const std::byte> x;          // [tokens, k]
  Rows<std::byte> y;                // [tokens, n]
};

// Refuses a bad entry of `adapters` before it writes anything. It runs in the context's workspace.
void add_lora(const Context& context, const Lora& lora);

}  // namespace cpu_ops
