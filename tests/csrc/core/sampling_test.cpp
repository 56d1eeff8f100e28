#include "core/sampling/sampling.h"

#include <algorithm>
#include <cmath>

#include "buffer.h"
#include "harness.h"

namespace cpu_ops::test {
namespace {

TEST(greedy_takes_the_first_largest_and_skips_nan) {
  for (const Dtype dtype : kAllDtypes) {
    for (const Index count : {2, 7, 8, 9, 255, 256, 257, 700}) {
      const Buffer logits = Buffer::random(dtype, count);
      logits.set(0, NAN);
      for (const Index winner : {count - 1, count / 2}) {
        logits.set(winner, 2);
        CHECK(greedy_token({context.kernels(dtype).rowwise, dtype, logits.at(), count}) == winner, count);
      }
    }
  }
}

TEST(a_draw_lands_on_the_token_whose_share_holds_it) {
  constexpr Index kCount = 531;
  for (const Dtype dtype : kAllDtypes) {
    const Buffer logits = Buffer::random(dtype, kCount, 3);
    for (const Index masked : {0, 1, 255, 256, 530}) logits.set(masked, -INFINITY);
    const Buffer scratch(Dtype::kFloat32, kScratchPerToken * kCount);
    const auto sample = [&](double draw) {
      return sample_token({context.kernels(dtype).rowwise, dtype, logits.at(), kCount}, 0.5F, draw, scratch.floats());
    };

    double total = 0;
    for (const double logit : logits.values()) total += std::exp(logit / 2);
    double below = 0;
    for (Index token = 0; token < kCount; ++token) {
      const double share = std::exp(logits[token] / 2) / total;
      if (share > 0 && (!quick() || token % 16 == 1)) CHECK(sample(below + share / 2) == token, token);
      below += share;
    }
    CHECK(sample(0) == 2 && sample(1 - 0x1p-53) == 529);
  }
}

TEST(top_k_and_top_p_keep_what_a_sort_would) {
  constexpr Index kCount = 1001;
  for (const Index top_k : {0, 1, 3, 50, 1001}) {
    for (const float top_p : {0.0F, 0.3F, 0.95F, 1.0F}) {
      const Buffer logits = Buffer::random(Dtype::kFloat32, kCount, 5);
      const std::vector<double> before = logits.values();
      std::vector<double> sorted = before;
      std::ranges::sort(sorted, std::greater());
      if (top_k > 0) sorted.resize(top_k);
      double goal = 0;
      for (const double logit : sorted) goal += top_p * std::exp(logit);
      std::size_t last = 0;
      while (last + 1 < sorted.size() && (top_p == 1 || (goal -= std::exp(sorted[last])) > 0)) ++last;

      const Buffer scratch(Dtype::kFloat32, kScratchPerToken * kCount);
      keep_top(context.kernels(Dtype::kFloat32).rowwise, {logits.floats(), kCount}, top_k, top_p, scratch.floats());
      for (Index i = 0; i < kCount; ++i)
        CHECK(logits[i] == (before[i] >= sorted[last] ? before[i] : -INFINITY), top_k, top_p);
    }
  }
}

TEST(top_p_keeps_only_the_ties_that_it_needs_and_top_k_keeps_all) {
  const auto kept = [&](std::vector<float> logits, Index top_k, float top_p) {
    std::vector<float> scratch(kScratchPerToken * logits.size());
    keep_top(context.kernels(Dtype::kFloat32).rowwise, logits, top_k, top_p, scratch.data());
    std::string marks;
    for (const float logit : logits) marks += logit == -INFINITY ? '.' : 'x';
    return marks;
  };
  CHECK(kept({20, 20, 10, 5}, 0, 0.01F) == ".x..");
  CHECK(kept({20, 20, 10, 5}, 0, 0) == ".x..");
  CHECK(kept({20, 20, 10, 5}, 0, 0.6F) == "xx..");
  CHECK(kept({0, 0, 0, 0, 0}, 0, 0.5F) == "..xxx");
  CHECK(kept({0, 2, 0, 0, -9}, 0, 0.85F) == ".xxx.");
  CHECK(kept({20, 20, 10, 5}, 1, 1) == "xx..");
}

}  // namespace
}  // namespace cpu_ops::test
