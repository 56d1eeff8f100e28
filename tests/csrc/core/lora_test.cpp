#include "core/lora/lora.h"

#include <cmath>
#include <cstring>

#include "buffer.h"
#include "harness.h"

namespace cpu_ops::test {
namespace {

constexpr Index kAdapters = 2;

void check(const Context& context, Dtype dtype, Index tokens, Index k, Index rank, Index n) {
  const Buffer x = Buffer::random(dtype, tokens * k);
  const Buffer a = Buffer::random(dtype, kAdapters * rank * k, 0.1);
  const Buffer b = Buffer::random(dtype, kAdapters * n * rank);
  const Buffer before = Buffer::random(dtype, tokens * n);
  std::vector<Index> adapters(tokens);
  for (Index& adapter : adapters) adapter = between(-1, kAdapters - 1);

  // Runs the tokens `step` at a time.
  const auto run = [&](const Context& on, Index step) {
    const Buffer y(dtype, tokens * n);
    std::memcpy(y.at(), before.at(), tokens * n * element_bytes(dtype));
    for (Index t = 0; t < tokens; t += step) {
      add_lora(on, {dtype,
                    kAdapters,
                    k,
                    rank,
                    n,
                    {{a.at(), k, 1}, rank * k},
                    {{b.at(), rank, 1}, n * rank},
                    std::span(adapters).subspan(t, step),
                    {x.at(t * k), k},
                    {y.at(t * n), n}});
    }
    return y;
  };
  const Buffer y = run(with_threads(context, 3), tokens);
  CHECK(run(context, 1).same_as(y), tokens, k, rank, n);

  for (Index t = 0; t < tokens; ++t) {
    std::vector<double> shrunk(adapters[t] < 0 ? 0 : rank);
    for (Index i = 0; i < std::ssize(shrunk) * k; ++i)
      shrunk[i / k] += x[t * k + i % k] * a[adapters[t] * rank * k + i];
    for (Index c = 0; c < n; ++c) {
      double expected = before[t * n + c];
      double slack = 1e-5;
      for (Index r = 0; r < std::ssize(shrunk); ++r) {
        expected += shrunk[r] * b[(adapters[t] * n + c) * rank + r];
        slack += half_step(dtype, shrunk[r]);
      }
      CHECK(std::abs(y[t * n + c] - expected) <= half_step(dtype, expected) + slack, t, c, rank);
    }
  }
}

TEST(adapters_are_right_and_have_the_same_bits_in_any_batch) {
  for (const Dtype dtype : kAllDtypes) {
    check(context, dtype, 5, 261, 16, 131);
    check(context, dtype, 7, 9, 3, 5);
  }
  check(context, Dtype::kBFloat16, 170, 8, 2, 17);
}

}  // namespace
}  // namespace cpu_ops::test
