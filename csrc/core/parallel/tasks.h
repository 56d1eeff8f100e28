// Two ways to spread numbered tasks over threads: run_ranged for tasks of equal cost, and run_queued for unequal ones.
//
// A worker is one call of the function that Context::parallel_for runs, and its number selects its scratch memory. No
// task ever waits for another, so the work finishes even if all workers run on one thread. Nothing here allocates.
#pragma once

#include <atomic>
#include <utility>

#include "core/context.h"

namespace cpu_ops {

// As many CPUs as Linux's cpu_set_t holds.
inline constexpr Index kMaxWorkers = 1024;

// Planners aim at this many tasks for each worker, so that the last worker does not finish long after the first.
inline constexpr Index kTasksPerWorker = 4;

// How many workers to wake for `work`, if waking one pays only for at least `work_per_worker`.
inline Index workers_for(const Context& context, Index work, Index work_per_worker) {
  return clamp(work / work_per_worker, 1, min(context.threads, kMaxWorkers));
}

// Calls work(worker) for each worker. A single worker runs on the calling thread, with no parallel region.
template <class Work>
void run_workers(const Context& context, Index workers, const Work& work) {
  workers == 1 ? work(0) : context.parallel_for(workers, work);
}

// One worker's access to a shared counter of tasks. Once the tasks run out, it returns numbers past the last one.
class QueueReader {
 public:
  explicit QueueReader(std::atomic<Index>& next_task) : next_task_(next_task) {}

  // Reserves this worker's next task and returns it, so that its data can be prefetched.
  Index peek() {
    if (reserved_ < 0) reserved_ = next_task_.fetch_add(1, std::memory_order_relaxed);
    return reserved_;
  }

  Index pop() {
    peek();
    return std::exchange(reserved_, -1);
  }

 private:
  std::atomic<Index>& next_task_;
  Index reserved_ = -1;
};

// Calls work(queue, worker) once for each worker, all of which read from one queue.
template <class Work>
void run_with_queue(const Context& context, Index tasks, Index workers, const Work& work) {
  if (tasks == 0) return;
  alignas(kCacheLine) std::atomic<Index> next_task = 0;
  run_workers(context, min(workers, tasks), [&](Index worker) {
    QueueReader queue(next_task);
    work(queue, worker);
  });
}

// Calls run(task, worker) for each task. A free worker takes the next, so the tasks should be sorted longest first.
template <class Run>
void run_queued(const Context& context, Index tasks, Index workers, const Run& run) {
  run_with_queue(context, tasks, workers, [&](QueueReader& queue, Index worker) {
    for (Index task = queue.pop(); task < tasks; task = queue.pop()) run(task, worker);
  });
}

// Gives each worker a contiguous range of tasks, with work stealing.
//
// A worker thus streams through one region of memory, and through the same one on every call. When it is done it steals
// from a few neighbours, in case the system has delayed them. It steals from the end of their ranges, which does not
// disturb their streams.
class TaskRanges {
 public:
  TaskRanges(Index tasks, Index workers) : tasks_(tasks), workers_(workers) {
    for (Index w = 0; w < workers; ++w) ranges_[w] = {first_task(w + 1) - first_task(w), first_task(w + 1)};
  }

  // Calls run(task) until there is no task left for this worker.
  template <class Run>
  void drain(Index worker, const Run& run) {
    constexpr Index kNeighbours = 3;
    for (Index task = first_task(worker); decrement(ranges_[worker].unclaimed) >= 0; ++task) run(task);
    for (Index i = 1; i <= min(workers_ - 1, kNeighbours); ++i) {
      Range& victim = ranges_[(worker + i) % workers_];
      while (decrement(victim.unclaimed) >= 0) run(decrement(victim.end));
    }
  }

  [[nodiscard]] Index first_task(Index worker) const { return tasks_ * worker / workers_; }

 private:
  // Its owner and thieves both claim a task by decrementing `unclaimed`, so they never take the same one.
  // The members are not std::atomic, whose constructor would write to all kMaxWorkers cache lines on every call.
  struct alignas(kCacheLine) Range {
    Index unclaimed;
    Index end;
  };

  static Index decrement(Index& shared) { return __atomic_sub_fetch(&shared, 1, __ATOMIC_RELAXED); }

  Index tasks_;
  Index workers_;
  Range ranges_[kMaxWorkers];
};

// Calls run(task, worker) for each task.
template <class Run>
void run_ranged(const Context& context, Index tasks, Index workers, const Run& run) {
  if (tasks == 0) return;
  workers = min(workers, tasks);
  TaskRanges ranges(tasks, workers);
  run_workers(context, workers, [&](Index worker) { ranges.drain(worker, [&](Index task) { run(task, worker); }); });
}

}  // namespace cpu_ops
