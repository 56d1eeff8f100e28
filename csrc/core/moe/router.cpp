#include "core/moe/router.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/error.h"
#include "core/parallel/tasks.h"

namespace cpu_ops {
namespace {

constexpr Index kScoresPerWorker = 1 << 11;

bool is_higher(float a, float b) { return !(a <= b) && !std::isnan(b); }

// An insertion sort that keeps only the first few. Most scores cost one comparison, with the lowest that is kept.
template <class Id>
void choose(std::span<const float> scores, std::span<Id> chosen) {
  const Index k = std::ssize(chosen);
  float lowest = 0;
  for (Index expert = 0; expert < std::ssize(scores); ++expert) {
    const float score = scores[expert];
    if (expert >= k && !is_higher(score, lowest)) continue;
    const Index last = min(expert, k - 1);
    Index place = last;
    for (; place > 0 && is_higher(score, scores[chosen[place - 1]]); --place) chosen[place] = chosen[place - 1];
    chosen[place] = static_cast<Id>(expert);
    lowest = scores[chosen[last]];
  }
}

// The scores are the values that it writes, divided by what it returns.
float score(const RowwiseKernels& kernels, const Router& router, const std::byte* logits, std::span<float> scores) {
  if (!router.uses_sigmoid) {
    return kernels.exp_logits(logits, router.experts, kernels.max_logit(logits, router.experts), 1, scores.data());
  }
  kernels.widen(logits, router.experts, scores.data());
  for (float& x : scores) x = 1 / (1 + std::exp(-x));
  return 1;
}

void rule_out_worse_clusters(const Router& router, std::span<float> merits) {
  const Index size = router.experts / router.clusters;
  float cluster_merits[kMaxRoutedExperts];
  std::int32_t ranking[kMaxRoutedExperts];
  for (Index c = 0; c < router.clusters; ++c) {
    const std::span cluster = merits.subspan(c * size, size);
    const std::span best(ranking, router.bias ? min(size, 2) : 1);
    choose(cluster, best);
    cluster_merits[c] = 0;
    for (const std::int32_t i : best) cluster_merits[c] += cluster[i];
  }
  const std::span ranked(ranking, router.clusters);
  choose(std::span(cluster_merits, router.clusters), ranked);
  for (const Index c : ranked.subspan(router.top_clusters))
    std::ranges::fill(merits.subspan(c * size, size), -INFINITY);
}

void route_token(const Context& context, const Router& router, const std::byte* logits, std::span<std::int32_t> ids,
                 std::span<float> weights) {
  float buffers[2][kMaxRoutedExperts];
  const std::span scores(buffers[0], router.experts);
  const std::span merits(buffers[1], router.experts);
  const float factor = 1 / score(context.kernels(router.dtype).rowwise, router, logits, scores);
  if (router.bias) context.kernels(router.bias_dtype).rowwise.widen(router.bias, router.experts, merits.data());
  for (Index e = 0; e < router.experts; ++e) merits[e] = (router.bias ? merits[e] : 0) + scores[e] * factor;
  if (router.top_clusters < router.clusters) rule_out_worse_clusters(router, merits);
  choose(merits, ids);

  float chosen_sum = 0;
  for (const std::int32_t id : ids) chosen_sum += scores[id];
  for (Index j = 0; j < router.top_k; ++j) {
    weights[j] = (router.renormalizes ? scores[ids[j]] / chosen_sum : scores[ids[j]] * factor) * router.scale;
  }
}

}  // namespace

void check(const Router& router) {
  constexpr const char* kOp = "route";
  if (router.experts < 1 || router.experts > kMaxRoutedExperts) {
    refuse(kOp, "logits has ", router.experts, " experts, but must have from 1 to ", kMaxRoutedExperts);
  }
  if (router.clusters < 1 || router.experts % router.clusters != 0) {
    refuse(kOp, "clusters is ", router.clusters, ", but must divide the ", router.experts, " experts");
  }
  if (router.top_clusters < 1 || router.top_clusters > router.clusters) {
    refuse(kOp, "top_clusters is ", router.top_clusters, ", but must be from 1 to the ", router.clusters, " clusters");
  }
  if (const Index most = router.experts / router.clusters * router.top_clusters;
      router.top_k < 1 || router.top_k > most) {
    refuse(kOp, "top_k is ", router.top_k, ", but must be from 1 to the ", most, " experts of the best clusters");
  }
}

void route(const Context& context, const Router& router, Rows<const std::byte> logits, Index tokens, std::int32_t* ids,
           float* weights) {
  const Index k = router.top_k;
  run_ranged(context, tokens, workers_for(context, tokens * router.experts, kScoresPerWorker), [&](Index token, Index) {
    route_token(context, router, logits.data + token * logits.stride * element_bytes(router.dtype),
                std::span(ids + token * k, k), std::span(weights + token * k, k));
  });
}

void top_k(const Context& context, const float* scores, Index rows, Index experts, Index k, Index* chosen) {
  if (k == 0) return;
  run_ranged(context, rows, workers_for(context, rows * experts, kScoresPerWorker), [&](Index row, Index) {
    choose(std::span(scores + row * experts, experts), std::span(chosen + row * k, k));
  });
}

}  // namespace cpu_ops
