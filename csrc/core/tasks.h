// Two ways to spread tasks over workers. Tasks never wait for each other, so both finish on any number of
// threads. Each calls run(task, worker), where `worker` is below `workers` and picks that worker's scratch
// memory.
#pragma once

#include <atomic>
#include <utility>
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

// With no task above this share of a worker's load, the last one to finish is not much later than the first.
inline constexpr Index kTasksPerWorker = 4;

// Reading a weight or a token from memory takes about as long as its arithmetic for so many rows.
inline constexpr Index kRowsPerRead = 4;

// One worker's end of a queue of tasks. Past the last task, numbers go on rising.
class Taker {
 public:
  explicit Taker(std::atomic<Index>& queue) : queue_(queue) {}

  // Claims what `take` will give next.
  Index peek() { return claimed_ = claimed_ < 0 ? queue_.fetch_add(1, std::memory_order_relaxed) : claimed_; }

  Index take() {
    peek();
    return std::exchange(claimed_, -1);
  }

 private:
  std::atomic<Index>& queue_;
  Index claimed_ = -1;
};

// Calls work(taker, worker) once for each worker.
template <class Work>
void run_takers(const Context& context, Index tasks, Index workers, const Work& work) {
  if (tasks == 0) return;
  alignas(kCacheLine) std::atomic<Index> queue = 0;
  run_workers(context, min(workers, tasks), [&](Index worker) {
    Taker taker(queue);
    work(taker, worker);
  });
}

// For tasks of unlike cost, sorted longest first: a free worker takes the next.
template <class Run>
void run_queued(const Context& context, Index tasks, Index workers, const Run& run) {
  run_takers(context, tasks, workers, [&](Taker& taker, Index worker) {
    for (Index task = 0; (task = taker.take()) < tasks;) run(task, worker);
  });
}

// For tasks of like cost: each worker has a contiguous range, so it streams through memory, and through the same memory
// on every call. One that is done helps its next few neighbours, in case the system has slowed them. It takes their
// last tasks, and so leaves their streams alone.
class Ranges {
 public:
  Ranges(Index tasks, Index workers)
      : tasks_(tasks), workers_(workers), many_(workers > std::ssize(few_) ? workers : 0) {
    for (Index w = 0; w < workers; ++w) {
      range(w).left.store(first(w + 1) - first(w), std::memory_order_relaxed);
      range(w).end.store(first(w + 1), std::memory_order_relaxed);
    }
  }

  [[nodiscard]] static Index first(Index tasks, Index workers, Index worker) { return tasks * worker / workers; }

  // Calls run(task) until the worker finds no more.
  template <class Run>
  void drain(Index worker, const Run& run) {
    constexpr Index kNeighbours = 3;
    for (Index task = first(worker); range(worker).claim(); ++task) run(task);
    for (Index i = 1; i <= min(workers_ - 1, kNeighbours); ++i) {
      Range& other = range((worker + i) % workers_);
      while (other.claim()) run(other.end.fetch_sub(1, std::memory_order_relaxed) - 1);
    }
  }

 private:
  struct alignas(kCacheLine) Range {
    std::atomic<Index> left;
    std::atomic<Index> end;

    bool claim() { return left.fetch_sub(1, std::memory_order_relaxed) > 0; }
  };

  [[nodiscard]] Index first(Index worker) const { return first(tasks_, workers_, worker); }
  Range& range(Index worker) { return many_.empty() ? few_[worker] : many_[worker]; }

  Index tasks_;
  Index workers_;
  Range few_[16];  // A small layer takes so little time that an aligned allocation would show.
  std::vector<Range> many_;
};

template <class Run>
void run_ranged(const Context& context, Index tasks, Index workers, const Run& run) {
  if (tasks == 0) return;
  workers = min(workers, tasks);
  Ranges ranges(tasks, workers);
  run_workers(context, workers, [&](Index worker) { ranges.drain(worker, [&](Index task) { run(task, worker); }); });
}

}  // namespace cpu_ops
