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

// An integer that rises as a float falls. This is its own inverse.
std::uint32_t flip(std::uint32_t bits) { return bits >> 31 != 0 ? bits : ~bits & 0x7fffffff; }

// The value at which weight(i), added up from the largest value down, reaches `goal`. It is found by radix selection,
// 11 bits to a pass.
template <class Weight>
float value_at(std::span<const float> values, double goal, const Weight& weight) {
  constexpr int kBits = 11;
  std::uint64_t prefix = 0;
  for (int shift = 2 * kBits; shift >= 0; shift -= kBits) {
    std::array<double, 1 << kBits> bins = {};
    for (Index i = 0; i < std::ssize(values); ++i) {
      const std::uint64_t digits = flip(std::bit_cast<std::uint32_t>(values[i] + 0.0F)) >> shift;
      if (digits >> kBits == prefix) bins[digits % bins.size()] += weight(i);
    }
    std::size_t last = bins.size() - 1;  // Rounding may leave the goal just out of reach.
    while (last > 0 && bins[last] == 0) --last;
    std::size_t bin = 0;
    for (; bin < last && (bins[bin] == 0 || bins[bin] < goal); ++bin) goal -= bins[bin];
    prefix = prefix << kBits | bin;
  }
  return std::bit_cast<float>(flip(static_cast<std::uint32_t>(prefix)));
}

float kth_largest(std::span<const float> values, Index k) {
  return value_at(values, static_cast<double>(k), [](Index) { return 1.0; });
}

// Copies the values that reach `floor` to `out`, which may be where they are.
std::span<const float> at_least(std::span<const float> values, float floor, float* out) {
  float* end = out;
  for (const float value : values) {
    *end = value;
    end += value >= floor ? 1 : 0;
  }
  return {out, end};
}

// Each of these two first finds a floor that leaves few logits to select from, and holds those in `room`.

float top_k_cut(const Kernels& kernels, std::span<const float> logits, Index k, float* room) {
  const Logits row = {kernels, std::as_bytes(logits).data(), std::ssize(logits)};
  const Index stretches = ceil_div(row.count, kStretch);
  for (Index s = 0; s < stretches; ++s) room[s] = max_of(row, s * kStretch, kStretch);
  const float floor = k <= stretches ? kth_largest({room, room + stretches}, k) : kMasked;
  return kth_largest(at_least(logits, floor, room), k);
}

float top_p_cut(const Kernels& kernels, std::span<const float> logits, float p, float* room, float* weights) {
  const float largest = kernels.sampling.max(std::as_bytes(logits).data(), std::ssize(logits));
  if (!std::isfinite(largest)) return kMasked;
  const auto weigh = [&](std::span<const float> values) {
    return kernels.sampling.weigh(std::as_bytes(values).data(), std::ssize(values), largest, 1, weights);
  };
  const float total = weigh(logits);
  // All the tokens that are lighter than this weigh less, together, than half of what may be left out.
  const float light = (1 - p) * total / static_cast<float>(2 * logits.size());
  const std::span<const float> heavy = at_least(logits, std::min(largest, largest + std::log(light)), room);
  weigh(heavy);
  return value_at(heavy, static_cast<double>(p) * total, [&](Index i) { return weights[i]; });
}

void mask_below(std::span<float> logits, float cut) {
  for (float& logit : logits) logit = logit >= cut ? logit : kMasked;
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
Index sample_token(const Logits& logits, float scale, double draw, float* scratch) {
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
  float* const weights = scratch;  // Of each chunk.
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

void keep_top(const Kernels& float_kernels, std::span<float> logits, Index top_k, float top_p, float* scratch) {
  const Index count = std::ssize(logits);
  if (top_k > 0 && top_k < count) mask_below(logits, top_k_cut(float_kernels, logits, top_k, scratch));
  if (top_p < 1) mask_below(logits, top_p_cut(float_kernels, logits, top_p, scratch, scratch + count));
}

}  // namespace cpu_ops
