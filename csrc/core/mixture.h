// A mixture of experts: out[t] = sum over choices c of weights[t, c] * down_e(gate_up_e(x[t])), with e = ids[t, c].
//
// A token's bits depend on that token alone: each layer's do, and the choices are added in their own order.
#pragma once

#include "core/linear.h"

namespace cpu_ops {

// One layer of every expert, stacked in one packed weight. Each expert starts on a panel; the bias is dense.
struct Experts {
  WeightShape shape;  // Of one expert.
  Weight weight;
};

struct Mixture {
  Index experts = 0;
  Index tokens = 0;
  Index choices = 0;
  Rows<const std::byte> x;
  const std::int32_t* ids = nullptr;  // -1 for an expert that another rank has.
  const float* weights = nullptr;
  Experts gate_up;
  Experts down;
  Activation activation = Activation::kSilu;
  std::byte* out = nullptr;
};

// What passes between the two layers. It stops growing at a few hundred rows for each expert.
Index mixture_scratch_bytes(const Context& context, const Mixture& call);

void mixture(const Context& context, const Mixture& call, std::byte* scratch);

}  // namespace cpu_ops
