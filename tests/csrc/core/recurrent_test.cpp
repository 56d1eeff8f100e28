#include "core/recurrent/recurrent.h"

#include <cmath>
#include <numeric>

#include "buffer.h"
#include "harness.h"

namespace cpu_ops::test {
namespace {

// Calls run(first token, batch) for each chunk of one request, whose state is in the second of two pages.
template <class Run>
void in_chunks(Index tokens, Index most, const Run& run) {
  for (Index first = 0, count = 0; first < tokens; first += count) {
    count = min(tokens - first, most == tokens ? most : between(1, most));
    const std::int32_t starts[] = {0, static_cast<std::int32_t>(count)};
    const std::int32_t lengths[] = {static_cast<std::int32_t>(first + count)};
    const std::int32_t pages[] = {1};
    run(first, RecurrentBatch{{count, starts}, lengths, pages, 2});
  }
}

void check_conv(const Context& context, Dtype dtype, Index tokens, Index channels, Index width) {
  const Buffer x = Buffer::random(dtype, tokens * channels);
  const Buffer weight = Buffer::random(dtype, width * channels);
  const Buffer bias = Buffer::random(dtype, channels);
  const auto run = [&](const Context& on, Index most) {
    const Buffer state(dtype, 2 * (width - 1) * channels);
    const Buffer out(dtype, tokens * channels);
    in_chunks(tokens, most, [&](Index first, const RecurrentBatch& batch) {
      causal_conv(on,
                  {dtype,
                   channels,
                   width,
                   true,
                   weight.at(),
                   bias.at(),
                   {state.at(), (width - 1) * channels},
                   {x.at(first * channels), channels},
                   out.at(first * channels)},
                  batch);
    });
    return out;
  };
  const Buffer out = run(context, tokens);
  CHECK(run(with_threads(context, 3), 3).same_as(out), channels, width);
  for (Index i = 0; i < tokens * channels; ++i) {
    double sum = bias[i % channels];
    for (Index back = 0; back < width && back * channels <= i; ++back) {
      sum += x[i - back * channels] * weight[(width - 1 - back) * channels + i % channels];
    }
    const double expected = sum / (1 + std::exp(-sum));
    CHECK(std::abs(out[i] - expected) <= half_step(dtype, expected) + 2e-6, i, channels, width);
  }
}

TEST(the_convolution_is_right_and_has_the_same_bits_in_any_chunks) {
  for (const Dtype dtype : kAllDtypes) {
    for (const Index width : {1, 2, 4}) check_conv(context, dtype, 9, 37, width);
  }
  check_conv(context, Dtype::kBFloat16, 6, 2100, 4);
}

// Two heads that share one key head.
struct ScanCase {
  static constexpr Index kHeads = 2;
  ScanRule rule;
  Dtype dtype;
  Index tokens;
  Index key_size;
  Index value_size;

  Buffer queries = Buffer::random(dtype, tokens* key_size);
  Buffer keys = Buffer::random(dtype, tokens* key_size);
  Buffer values = Buffer::random(dtype, tokens * kHeads * value_size);
  Buffer times = Buffer::random(dtype, tokens* kHeads, 4);
  Buffer betas = Buffer::random(dtype, tokens* kHeads, 4);
  float time_biases[kHeads] = {-1, 0.5F};
  float decay_rates[kHeads] = {-0.1F, -1};
  float skips[kHeads] = {0.3F, -2};

  [[nodiscard]] Buffer run(const Context& context, Index most) const {
    const Index page = kHeads * key_size * value_size;
    const Buffer state(Dtype::kFloat32, 2 * page);
    const Buffer out(dtype, values.size());
    in_chunks(tokens, most, [&](Index first, const RecurrentBatch& batch) {
      const auto heads = [&](const Buffer& buffer, Index count, Index size) -> Heads<const std::byte> {
        return {buffer.at(first * count * size), count * size, size};
      };
      scan(context,
           {rule,
            dtype,
            kHeads,
            1,
            key_size,
            value_size,
            time_biases,
            decay_rates,
            skips,
            {state.floats(), page},
            heads(queries, 1, key_size),
            heads(keys, 1, key_size),
            heads(values, kHeads, value_size),
            heads(times, kHeads, 1),
            heads(betas, kHeads, 1),
            out.at(first * kHeads * value_size)},
           batch);
    });
    return out;
  }

  // A token's key or query, which the delta rule scales to `length`.
  [[nodiscard]] std::vector<double> vector_of(const Buffer& buffer, Index token, double length) const {
    std::vector<double> x(key_size);
    for (Index i = 0; i < key_size; ++i) x[i] = buffer[token * key_size + i];
    const double factor = length / std::sqrt(dot(x, x) + 1e-6);
    for (double& element : x) element *= rule == ScanRule::kMamba2 ? 1 : factor;
    return x;
  }

  static double dot(const std::vector<double>& a, const std::vector<double>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  }

  void check_head(const Buffer& out, Index head) const {
    const bool is_mamba = rule == ScanRule::kMamba2;
    std::vector columns(value_size, std::vector<double>(key_size));
    for (Index t = 0; t < tokens; ++t) {
      const std::vector key = vector_of(keys, t, 1);
      const std::vector query = vector_of(queries, t, 1 / std::sqrt(key_size));
      const double step = std::log1p(std::exp(times[t * kHeads + head] + time_biases[head]));
      const double decay = std::exp(step * decay_rates[head]);
      const double beta = 1 / (1 + std::exp(-betas[t * kHeads + head]));
      for (Index c = 0; c < value_size; ++c) {
        const Index at = (t * kHeads + head) * value_size + c;
        const double update = is_mamba ? step * values[at] : beta * (values[at] - decay * dot(key, columns[c]));
        for (Index i = 0; i < key_size; ++i) columns[c][i] = decay * columns[c][i] + key[i] * update;
        const double expected = dot(query, columns[c]) + (is_mamba ? skips[head] * values[at] : 0);
        CHECK(std::abs(out[at] - expected) <= half_step(dtype, expected) + (is_mamba ? 4e-5 : 2e-6), t, c, value_size);
      }
    }
  }
};

TEST(both_recurrences_are_right_and_have_the_same_bits_in_any_chunks) {
  for (const ScanRule rule : {ScanRule::kMamba2, ScanRule::kGatedDelta}) {
    for (const Dtype dtype : kAllDtypes) {
      for (const auto& [key_size, value_size] : {std::pair(2, 1), {18, 32}, {6, 53}}) {
        const ScanCase layer = {rule, dtype, 19, key_size, value_size};
        const Buffer out = layer.run(context, layer.tokens);
        CHECK(layer.run(context, 1).same_as(out), key_size, value_size);
        CHECK(layer.run(with_threads(context, 3), 7).same_as(out), key_size, value_size);
        for (Index head = 0; head < ScanCase::kHeads; ++head) layer.check_head(out, head);
      }
    }
  }
}

}  // namespace
}  // namespace cpu_ops::test
