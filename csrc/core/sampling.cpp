#include "core/sampling.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

namespace cpu_ops {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

// Searches run over whole chunks with the ISA's kernels, and token by token only inside the chunk that they
// find.
constexpr Index kStretch = 256;

const std::byte* token_at(const Logits& logits, Index token) {
  return logits.data + token * logits.kernels.element_bytes;
}

float max_of(const Logits& logits, Index begin, Index count) {
  return logits.kernels.sampling.max(token_at(logits, begin), min(count, logits.count - begin));
}

// An integer that rises as a float falls.
std::uint32_t rank_of(float x) {
  if (std::isnan(x)) x = kMasked;
  const auto bits = std::bit_cast<std::uint32_t>(x + 0.0F);
  return bits >> 31 != 0 ? bits : ~bits & 0x7fffffff;
}

// Masks all that lies below the logit at which weight(token), added up from the largest down, reaches `goal`.
// That logit is found by radix selection, 11 bits to a pass.
template <class Weight>
void keep_until(float* logits, Index count, double goal, const Weight& weight) {
  constexpr int kBits = 11;
  std::uint64_t prefix = 0;
  for (int shift = 2 * kBits; shift >= 0; shift -= kBits) {
    std::array<double, 1 << kBits> bins = {};
    for (Index i = 0; i < count; ++i) {
      const std::uint64_t digits = rank_of(logits[i]) >> shift;
      if (digits >> kBits == prefix) bins[digits % bins.size()] += weight(i);
    }
    std::size_t last = bins.size() - 1;  // Rounding may leave the goal just out of reach.
    while (last > 0 && bins[last] == 0) --last;
    std::size_t bin = 0;
    for (; bin < last && (bins[bin] == 0 || bins[bin] < goal); ++bin) goal -= bins[bin];
    prefix = prefix << kBits | bin;
  }
  for (Index i = 0; i < count; ++i) logits[i] = rank_of(logits[i]) <= prefix ? logits[i] : kMasked;
}

}  // namespace

Index greedy_token(const Logits& logits) {
  Index token = 0;
  float largest = kMasked;
  for (Index begin = 0; begin < logits.count; begin += kStretch) {
    if (const float here = max_of(logits, begin, kStretch); here > largest) {
      largest = here;
      token = begin;
    }
  }
  while (max_of(logits, token, 1) < largest) ++token;
  return token;
}

double uniform_draw(std::int64_t seed, std::int64_t position, std::uint64_t stream) {
  // The output function of SplitMix64, a bijection in which every bit affects every other.
  const auto mix = [](std::uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  };
  return static_cast<double>(mix(mix(mix(seed) ^ position) ^ stream) >> 11) * 0x1p-53;
}

// Inverting the distribution function takes one random number, where the Gumbel trick takes two logarithms a
// token.
Index sample_token(const Logits& logits, float scale, double draw, float* weights) {
  const float largest = max_of(logits, 0, logits.count);
  if (!std::isfinite(largest) || !std::isfinite(scale)) return greedy_token(logits);
  const auto weigh = [&](Index begin, float* out) {
    return logits.kernels.sampling.weigh(token_at(logits, begin), min(kStretch, logits.count - begin), largest, scale,
                                         out);
  };
  // The first entry at which the running sum passes `rest`, which loses the entries before. Never an empty
  // one.
  const auto find = [](const float* entries, Index count, double& rest) {
    while (entries[count - 1] == 0) --count;
    Index i = 0;
    for (; i < count - 1 && entries[i] <= rest; ++i) rest -= entries[i];
    return i;
  };

  float chunk[kStretch];
  const Index chunks = ceil_div(logits.count, kStretch);
  double total = 0;
  for (Index c = 0; c < chunks; ++c) {
    weights[c] = weigh(c * kStretch, chunk);
    total += weights[c];
  }
  double rest = draw * total;
  const Index begin = find(weights, chunks, rest) * kStretch;
  weigh(begin, chunk);
  return begin + find(chunk, min(kStretch, logits.count - begin), rest);
}

void keep_top(const Kernels& float_kernels, float* logits, Index count, Index top_k, float top_p, float* weights) {
  if (top_k > 0 && top_k < count) keep_until(logits, count, static_cast<double>(top_k), [](Index) { return 1.0; });
  if (top_p >= 1) return;
  const auto* const bytes = reinterpret_cast<const std::byte*>(logits);
  const float largest = float_kernels.sampling.max(bytes, count);
  if (!std::isfinite(largest)) return;
  const double total = float_kernels.sampling.weigh(bytes, count, largest, 1, weights);
  keep_until(logits, count, top_p * total, [&](Index i) { return weights[i]; });
}

}  // namespace cpu_ops
