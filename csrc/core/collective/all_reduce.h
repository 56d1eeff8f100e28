// Adds a tensor up over the ranks of one machine, through memory that they share.
//
// Every rank adds all the parts itself, in float32 and in the order of the ranks. So all get the same bits, and an
// element's sum does not depend on the size of the tensor.
//
// A long tensor goes in rounds. In each, a rank fills a slot of its own, publishes the round's number, and waits until
// all have done so. Even and odd rounds have different slots, so one wait is enough: a rank that has finished waiting
// in round r + 1 knows that all others have finished reading the slots of round r.
#pragma once

#include <span>

#include "core/context.h"

namespace cpu_ops {

inline constexpr Index kMaxRanks = 256;

struct SharedSegment {
  // Starts on a cache line, and is all zeros before its first use:
  //
  //   | a cache line for each rank, with its latest round | slots [2][ranks] |
  std::span<std::byte> memory;
  Index ranks = 1;
  Index rank = 0;

  [[nodiscard]] Index slot_bytes() const {
    return round_down((std::ssize(memory) - ranks * kHardwareLine) / (2 * ranks), kHardwareLine);
  }
};

// Is asked about a rank for which this one has waited for a while.
using IsAlive = FunctionRef<bool(Index rank)>;

// Every rank must make the same calls, with the same counts. Throws std::runtime_error if a rank has died.
void all_reduce(const Context& context, const SharedSegment& segment, Dtype dtype, const std::byte* x, Index count,
                std::byte* out, IsAlive is_alive);

}  // namespace cpu_ops
