// Chooses each token's experts, and their weights, from the router's logits:
//
//   scores  = softmax(logits), or sigmoid(logits)
//   merits  = scores + bias
//   ids     = the top_k merits, among the experts of the best clusters
//   weights = scores[ids] * scale, perhaps divided by the sum of scores[ids]
//
// A cluster is a run of experts, which DeepSeek calls a group. Its merit is that of its best expert, or with a bias the
// sum for its best two. Of equal merits the lower index comes first, and NaN is the highest.
#pragma once

#include "core/context.h"

namespace cpu_ops {

inline constexpr Index kMaxRoutedExperts = 4096;

struct Router {
  Dtype dtype = Dtype::kFloat32;  // Of the logits.
  Index experts = 0;
  Index top_k = 0;
  bool uses_sigmoid = false;
  const std::byte* bias = nullptr;  // [experts], or null.
  Dtype bias_dtype = Dtype::kFloat32;
  Index clusters = 1;
  Index top_clusters = 1;
  bool renormalizes = false;
  float scale = 1;
};

// Refuses counts that do not fit together.
void check(const Router& router);

// `logits` is [tokens, experts], and `ids` and `weights` are [tokens, top_k], with the highest merit first.
void route(const Context& context, const Router& router, Rows<const std::byte> logits, Index tokens, std::int32_t* ids,
           float* weights);

// Only the choice, for a model that scores in a way of its own. For each row of `scores` [rows, experts], it writes the
// indices of the k highest to `chosen` [rows, k]. It needs k <= experts, and is for a small k.
void top_k(const Context& context, const float* scores, Index rows, Index experts, Index k, Index* chosen);

}  // namespace cpu_ops
