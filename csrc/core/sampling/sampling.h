// Chooses a token from a row of logits. Everywhere here, NaN counts as -infinity.
#pragma once

#include <span>

#include "core/context.h"

namespace cpu_ops {

// Each `scratch` argument must have this many floats for each token of the vocabulary.
inline constexpr Index kScratchPerToken = 2;

struct Logits {
  const RowwiseKernels& kernels;  // Those for `dtype`.
  Dtype dtype;
  const std::byte* data;
  Index count;
};

// The token with the largest logit. Of several equal ones, it is the first.
Index greedy_token(const Logits& logits);

// A pseudo-random number in [0, 1) that depends on these three alone, and so not on the rest of the batch.
double uniform_draw(std::int64_t seed, std::int64_t position, std::uint64_t stream);

// The token at which the running sum of softmax(logits * scale) exceeds `draw`.
Index sample_token(const Logits& logits, float scale, double draw, float* scratch);

// Keeps the `top_k` largest logits, and of those the fewest largest whose probabilities add up to `top_p`. The rest
// become -infinity. It takes linear time, with no sort.
//
// Ties are treated as vLLM's sort treats them: top-k keeps all that equal the kth, and top-p keeps only as many as it
// needs, preferring the higher token ids.
void keep_top(const RowwiseKernels& float_kernels, std::span<float> logits, Index top_k, float top_p, float* scratch);

}  // namespace cpu_ops
