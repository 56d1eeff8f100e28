// What an operation runs on: an ISA's kernels, a tuning record, threads and memory. The core owns none of them.
#pragma once

#include "contract/index.h"
#include "contract/isa.h"
#include "core/parallel/function_ref.h"
#include "core/platform/tuning.h"

namespace cpu_ops {

// The half-open range [begin, end).
struct Interval {
  Index begin = 0;
  Index end = 0;

  [[nodiscard]] Index size() const { return end - begin; }
};

inline constexpr Index kMaxNodes = 32;

struct Context {
  const Isa* isa = nullptr;
  const Tuning* tuning = nullptr;
  Caches caches;
  Index threads = 1;

  // Calls work(0) to work(count - 1) and waits for them. It may use any number of threads, even the caller's alone.
  void (*parallel_for)(Index count, FunctionRef<void(Index)> work) = nullptr;

  // Scratch memory for calls that are not prepared in advance. It starts on a cache line, and stays valid until the
  // same thread asks again. A plan's run() never calls this: its caller passes the workspace in.
  std::byte* (*workspace)(Index bytes) = nullptr;

  // If set, an op returns as soon as it has checked its arguments. Other providers use this to share our checks.
  bool checks_only = false;

  // The NUMA nodes among which the threads are divided, evenly and in order. It changes only who does which task.
  Index nodes = 1;

  // How many consecutive threads share an L3 cache, or 0 if that is not known. It changes only who wakes whom.
  Index threads_per_l3 = 0;

  [[nodiscard]] const Kernels& kernels(Dtype dtype) const { return isa->kernels[static_cast<int>(dtype)]; }
};

}  // namespace cpu_ops
