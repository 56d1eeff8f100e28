// Two ways to spread tasks over workers. Tasks never wait for each other, so both finish on any number of
// threads. Each calls run(task, worker), where `worker` is below `workers` and picks that worker's scratch
// memory.
#pragma once

#include <atomic>
#include <vector>

#include "core/context.h"

namespace cpu_ops {

// How many workers some work is worth, given the least that repays waking one.
inline Index workers_for(const Context& context, Index work, Index work_per_worker) {
  return clamp(work / work_per_worker, 1, context.threads);
}

template <class Work>
void run_workers(const Context& context, Index workers, const Work& work) {
  workers == 1 ? work(0) : context.parallel_for(workers, std::cref(work));
}

// For tasks of unlike cost, sorted longest first: a free worker takes the next.
template <class Run>
void run_queued(const Context& context, Index tasks, Index workers, const Run& run) {
  if (tasks == 0) return;
  std::atomic<Index> next = 0;
  run_workers(context, min(workers, tasks), [&](Index worker) {
    for (Index task = 0; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) run(task, worker);
  });
}

// For tasks of like cost: each worker has a contiguous range, so it streams through memory, and through the
// same memory on every call. One that is done helps its next few neighbours, in case the system has slowed
// them.
template <class Run>
void run_ranged(const Context& context, Index tasks, Index workers, const Run& run) {
  if (tasks == 0) return;
  constexpr Index kRangesVisited = 4;
  struct alignas(kCacheLine) Range {
    std::atomic<Index> next;
    Index end = 0;
  };
  workers = min(workers, tasks);
  // A small layer takes so little time that an aligned allocation would show.
  Range few[16];
  std::vector<Range> many(workers > std::ssize(few) ? workers : 0);
  Range* const ranges = many.empty() ? few : many.data();
  for (Index w = 0; w < workers; ++w) {
    ranges[w].next.store(tasks * w / workers, std::memory_order_relaxed);
    ranges[w].end = tasks * (w + 1) / workers;
  }
  run_workers(context, workers, [&](Index worker) {
    for (Index visit = 0; visit < min(workers, kRangesVisited); ++visit) {
      Range& range = ranges[(worker + visit) % workers];
      for (Index task = 0; (task = range.next.fetch_add(1, std::memory_order_relaxed)) < range.end;) run(task, worker);
    }
  });
}

}  // namespace cpu_ops
