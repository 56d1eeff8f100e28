// Choosing a token from a row of logits. `scratch` has room for kScratchPerToken floats a token.
#pragma once

#include <span>

#include "core/context.h"

namespace cpu_ops {

inline constexpr Index kScratchPerToken = 2;

struct Logits {
  const Kernels& kernels;
  const std::byte* data;
  Index count;
};

// The first of the largest. NaN counts as -infinity, here and below.
Index greedy_token(const Logits& logits);

// A number in [0, 1) that depends on these three alone.
double uniform_draw(std::int64_t seed, std::int64_t position, std::uint64_t stream);

// The token at which the running sum of softmax(logits * scale) passes `draw`.
Index sample_token(const Logits& logits, float scale, double draw, float* scratch);

// Keeps the `top_k` largest logits, and of those the fewest largest whose probability reaches `top_p`.
// Ties with the last one kept stay too, and the rest become -infinity. Nothing is sorted.
void keep_top(const Kernels& float_kernels, std::span<float> logits, Index top_k, float top_p, float* scratch);

}  // namespace cpu_ops
