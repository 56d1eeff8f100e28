// A checksum of a tensor's elements, at about the speed of memory. It tells a cache whether a weight has changed.
#include <torch/csrc/stable/library.h>

#include <array>
#include <atomic>
#include <bit>
#include <cstring>

#include "core/parallel/tasks.h"
#include "torch/support/argument.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

constexpr Index kChunkBytes = 64 << 10;
constexpr std::uint64_t kGolden = 0x9e3779b97f4a7c15;

// A bijection of either argument, so that a change to any one word changes the result.
std::uint64_t absorb(std::uint64_t state, std::uint64_t word) { return std::rotl((state ^ word) * kGolden, 29); }

// The lanes are independent, so that their multiplications overlap.
std::uint64_t checksum_of_chunk(const std::byte* bytes, Index count, std::uint64_t seed) {
  std::array<std::uint64_t, 8> lanes = {};
  const auto take = [&](const std::byte* from, Index size) {
    decltype(lanes) words = {};
    std::memcpy(words.data(), from, size);
    for (std::size_t i = 0; i < lanes.size(); ++i) lanes[i] = absorb(lanes[i], words[i]);
  };
  constexpr Index kStep = sizeof(lanes);
  const Index whole = round_down(count, kStep);
  for (Index i = 0; i < whole; i += kStep) take(bytes + i, kStep);
  take(bytes + whole, count - whole);
  for (const std::uint64_t lane : lanes) seed = absorb(seed, lane);
  return absorb(seed, 0);
}

Index checksum(Tensor tensor) {
  Argument values("checksum", "tensor", std::move(tensor));
  const std::byte* const bytes = values.dense().bytes();
  const Index size = values.tensor().numel() * static_cast<Index>(values.tensor().element_size());
  const Index chunks = ceil_div(size, kChunkBytes);
  if (chunks == 0) return 0;
  const Context context = current_context();
  std::atomic<std::uint64_t> sum = 0;
  run_queued(context, chunks, min(context.threads, chunks), [&](Index chunk, Index /*worker*/) {
    const Index begin = chunk * kChunkBytes;
    sum += checksum_of_chunk(bytes + begin, min(kChunkBytes, size - begin), chunk * kGolden);
  });
  return static_cast<Index>(sum.load());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) { m.def("_checksum(Tensor tensor) -> int"); }

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) { m.impl("_checksum", TORCH_BOX(&checksum)); }

}  // namespace cpu_ops
