#include "core/moe/top_k.h"

#include <cmath>
#include <span>

#include "core/parallel/tasks.h"

namespace cpu_ops {
namespace {

bool is_higher(float a, float b) { return !(a <= b) && !std::isnan(b); }

// An insertion sort that keeps only the first k. Most scores cost one comparison, with the lowest that is kept.
void choose(std::span<const float> scores, std::span<Index> chosen) {
  const Index k = std::ssize(chosen);
  float lowest = 0;
  for (Index expert = 0; expert < std::ssize(scores); ++expert) {
    const float score = scores[expert];
    if (expert >= k && !is_higher(score, lowest)) continue;
    const Index last = min(expert, k - 1);
    Index place = last;
    for (; place > 0 && is_higher(score, scores[chosen[place - 1]]); --place) chosen[place] = chosen[place - 1];
    chosen[place] = expert;
    lowest = scores[chosen[last]];
  }
}

}  // namespace

void top_k(const Context& context, const float* scores, Index rows, Index experts, Index k, Index* chosen) {
  if (k == 0) return;
  constexpr Index kScoresPerWorker = 1 << 11;
  run_ranged(context, rows, workers_for(context, rows * experts, kScoresPerWorker), [&](Index row, Index) {
    choose(std::span(scores + row * experts, experts), std::span(chosen + row * k, k));
  });
}

}  // namespace cpu_ops
