#include "core/sampling/sampling.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

namespace cpu_ops {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

// A search first finds the right chunk of this many tokens with the ISA's kernels, and goes token by token only there.
constexpr Index kChunkTokens = 256;

const std::byte* token_at(const Logits& logits, Index token) {
  return logits.data + token * element_bytes(logits.dtype);
}

float max_of(const Logits& logits, Index begin, Index count) {
  return logits.kernels.max_logit(token_at(logits, begin), min(count, logits.count - begin));
}

// Maps the bits of a float to an integer that sorts in the opposite order. Applied twice, it gives the bits back.
std::uint32_t descending_key(std::uint32_t bits) { return bits >> 31 != 0 ? bits : ~bits & 0x7fffffff; }

struct Selection {
  float value;
  double weight;  // Of all the entries that have this value.
  double needed;  // How much of that weight it takes to reach the goal.
};

// Imagine the values sorted from the largest down, and weight(i) summed in that order. This returns the value at which
// the sum reaches `goal`. It uses radix selection: each of three passes builds a histogram and fixes 11 more bits.
template <class Weight>
Selection value_at(std::span<const float> values, double goal, const Weight& weight) {
  constexpr int kBits = 11;
  std::uint64_t prefix = 0;
  double weight_of_bin = 0;
  for (int shift = 2 * kBits; shift >= 0; shift -= kBits) {
    std::array<double, 1 << kBits> bins = {};
    for (Index i = 0; i < std::ssize(values); ++i) {
      // Adding zero turns -0 into +0, so that equal values have equal keys.
      const std::uint64_t digits = descending_key(std::bit_cast<std::uint32_t>(values[i] + 0.0F)) >> shift;
      if (digits >> kBits == prefix) bins[digits % bins.size()] += weight(i);
    }
    std::size_t last = bins.size() - 1;  // The last bin in use, for when rounding leaves the sum short of the goal.
    while (last > 0 && bins[last] == 0) --last;
    std::size_t bin = 0;
    for (; bin < last && (bins[bin] == 0 || bins[bin] < goal); ++bin) goal -= bins[bin];
    prefix = prefix << kBits | bin;
    weight_of_bin = bins[bin];
  }
  return {std::bit_cast<float>(descending_key(static_cast<std::uint32_t>(prefix))), weight_of_bin, goal};
}

float kth_largest(std::span<const float> values, Index k) {
  return value_at(values, static_cast<double>(k), [](Index) { return 1.0; }).value;
}

// Copies the values that are at least `floor` to `out`, without branches.
std::span<const float> at_least(std::span<const float> values, float floor, float* out) {
  float* end = out;
  for (const float value : values) {
    *end = value;
    end += value >= floor ? 1 : 0;
  }
  return {out, end};
}

// The kth largest logit. It is at least the kth largest of the chunks' maxima, which leaves few logits to select from.
float top_k_cut(const RowwiseKernels& kernels, std::span<const float> logits, Index k, float* scratch) {
  const Logits row = {kernels, Dtype::kFloat32, std::as_bytes(logits).data(), std::ssize(logits)};
  const Index chunks = ceil_div(row.count, kChunkTokens);
  for (Index s = 0; s < chunks; ++s) scratch[s] = max_of(row, s * kChunkTokens, kChunkTokens);
  const float floor = k <= chunks ? kth_largest({scratch, scratch + chunks}, k) : kMasked;
  return kth_largest(at_least(logits, floor, scratch), k);
}

void mask_below(std::span<float> logits, float cut) {
  for (float& logit : logits) logit = logit >= cut ? logit : kMasked;
}

void mask_first(std::span<float> logits, float value, Index count) {
  for (auto logit = logits.begin(); count > 0 && logit != logits.end(); ++logit) {
    if (*logit != value) continue;
    *logit = kMasked;
    --count;
  }
}

void keep_top_p(const RowwiseKernels& kernels, std::span<float> logits, float p, float* scratch, float* weights) {
  const float largest = kernels.max_logit(std::as_bytes(logits).data(), std::ssize(logits));
  if (!std::isfinite(largest)) return mask_below(logits, kMasked);
  const auto exponentiate = [&](std::span<const float> values) {
    return kernels.exp_logits(std::as_bytes(values).data(), std::ssize(values), largest, 1, weights);
  };
  const float total = exponentiate(logits);

  // Tokens below this weight cannot be kept: all of them together hold less than half of the probability that top-p
  // drops. Leaving them out makes the selection much shorter.
  const float negligible = (1 - p) * total / static_cast<float>(2 * logits.size());
  const std::span candidates = at_least(logits, std::min(largest, largest + std::log(negligible)), scratch);
  exponentiate(candidates);
  const Selection cut = value_at(candidates, static_cast<double>(p) * total, [&](Index i) { return weights[i]; });
  mask_below(logits, cut.value);

  // Several logits may equal the cut, as is common in bfloat16. Only as many of them stay as it takes to reach p.
  const double weight_of_one = exponentiate({&cut.value, 1});
  if (!(weight_of_one > 0)) return;
  const double surplus = std::round(cut.weight / weight_of_one) - std::max(1.0, std::ceil(cut.needed / weight_of_one));
  if (surplus > 0) mask_first(logits, cut.value, static_cast<Index>(surplus));
}

}  // namespace

Index greedy_token(const Logits& logits) {
  Index token = 0;
  float largest = kMasked;
  for (Index begin = 0; begin < logits.count; begin += kChunkTokens) {
    if (const float here = max_of(logits, begin, kChunkTokens); here > largest) {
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

// Inverse transform sampling needs one random number for the row. The Gumbel trick would need one, and two logarithms,
// for every token.
Index sample_token(const Logits& logits, float scale, double draw, float* scratch) {
  const float largest = max_of(logits, 0, logits.count);
  if (!std::isfinite(largest) || !std::isfinite(scale)) return greedy_token(logits);
  const auto exponentiate = [&](Index begin, float* out) {
    return logits.kernels.exp_logits(token_at(logits, begin), min(kChunkTokens, logits.count - begin), largest, scale,
                                     out);
  };
  // Returns the first entry at which the running sum exceeds `rest`, and subtracts the entries before it from `rest`.
  // It never returns an entry of zero, even if rounding leaves the sum short.
  const auto find = [](const float* entries, Index count, double& rest) {
    while (entries[count - 1] == 0) --count;
    Index i = 0;
    for (; i < count - 1 && entries[i] <= rest; ++i) rest -= entries[i];
    return i;
  };

  float chunk[kChunkTokens];
  float* const weights = scratch;  // The total of each chunk.
  const Index chunks = ceil_div(logits.count, kChunkTokens);
  double total = 0;
  for (Index c = 0; c < chunks; ++c) {
    weights[c] = exponentiate(c * kChunkTokens, chunk);
    total += weights[c];
  }
  double rest = draw * total;
  const Index begin = find(weights, chunks, rest) * kChunkTokens;
  exponentiate(begin, chunk);
  return begin + find(chunk, min(kChunkTokens, logits.count - begin), rest);
}

void keep_top(const RowwiseKernels& float_kernels, std::span<float> logits, Index top_k, float top_p, float* scratch) {
  const Index count = std::ssize(logits);
  if (top_k > 0 && top_k < count) mask_below(logits, top_k_cut(float_kernels, logits, top_k, scratch));
  if (top_p < 1) keep_top_p(float_kernels, logits, top_p, scratch, scratch + count);
}

}  // namespace cpu_ops
