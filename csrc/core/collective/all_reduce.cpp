#include "core/collective/all_reduce.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <stdexcept>
#include <string>
#include <thread>

#include "core/parallel/tasks.h"

namespace cpu_ops {
namespace {

using namespace std::chrono_literals;

constexpr Index kElementsPerTask = 1 << 14;

Index* round_of(const SharedSegment& segment, Index rank) {
  return reinterpret_cast<Index*>(segment.memory.data() + rank * kHardwareLine);
}

std::byte* slot_of(const SharedSegment& segment, Index round, Index rank) {
  return segment.memory.data() + segment.ranks * kHardwareLine +
         (round % 2 * segment.ranks + rank) * segment.slot_bytes();
}

// Ranks in step arrive within microseconds of each other, so this starts by spinning. It yields as it does, in case
// they share a core. A rank that is later than that may be compiling, or dead.
void wait_for(const SharedSegment& segment, Index rank, Index round, IsAlive is_alive) {
  const auto has_arrived = [&] { return __atomic_load_n(round_of(segment, rank), __ATOMIC_ACQUIRE) >= round; };
  const auto start = std::chrono::steady_clock::now();
  while (!has_arrived()) {
    if (std::chrono::steady_clock::now() - start < 20ms) {
      std::this_thread::yield();
    } else if (is_alive(rank) || has_arrived()) {
      std::this_thread::sleep_for(200us);
    } else {
      throw std::runtime_error("cpu_ops.all_reduce: rank " + std::to_string(rank) + " of " +
                               std::to_string(segment.ranks) + " has died");
    }
  }
}

}  // namespace

void all_reduce(const Context& context, const SharedSegment& segment, Dtype dtype, const std::byte* x, Index count,
                std::byte* out, IsAlive is_alive) {
  const Index bytes = element_bytes(dtype);
  const Index slot_elements = segment.slot_bytes() / bytes;
  float ones[kMaxRanks];
  std::fill_n(ones, segment.ranks, 1.0F);

  for (Index first = 0; first < count; first += slot_elements) {
    const Index elements = min(slot_elements, count - first);
    const auto for_each_piece = [&](const auto& use) {
      run_ranged(context, ceil_div(elements, kElementsPerTask), workers_for(context, elements, kElementsPerTask),
                 [&](Index task, Index) {
                   use(task * kElementsPerTask * bytes, min(kElementsPerTask, elements - task * kElementsPerTask));
                 });
    };
    const Index round = *round_of(segment, segment.rank) + 1;
    for_each_piece([&](Index offset, Index size) {
      std::memcpy(slot_of(segment, round, segment.rank) + offset, x + first * bytes + offset, size * bytes);
    });
    __atomic_store_n(round_of(segment, segment.rank), round, __ATOMIC_RELEASE);
    for (Index rank = 0; rank < segment.ranks; ++rank) wait_for(segment, rank, round, is_alive);
    for_each_piece([&](Index offset, Index size) {
      const std::byte* parts[kMaxRanks];
      for (Index rank = 0; rank < segment.ranks; ++rank) parts[rank] = slot_of(segment, round, rank) + offset;
      context.kernels(dtype).rowwise.weighted_sum(parts, ones, segment.ranks, size, out + first * bytes + offset);
    });
  }
}

}  // namespace cpu_ops
