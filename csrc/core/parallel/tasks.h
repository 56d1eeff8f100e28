// Two ways to spread numbered tasks over workers: run_ranged for tasks of equal cost, and run_queued for unequal ones.
//
// No task ever waits for another, so the work finishes even if all workers run on one thread. Nothing here allocates.
#pragma once

#include <utility>

#include "core/parallel/team.h"

namespace cpu_ops {

// Planners aim at this many tasks for each worker, so that the last worker does not finish long after the first.
inline constexpr Index kTasksPerWorker = 4;

// Calls work(worker) for each worker. A single worker runs on the calling thread, with no parallel region.
template <class Work>
void run_workers(const Context& context, Index workers, const Work& work) {
  if (workers == 1) return work(0);
  if (Team* const team = Team::current()) return team->run(workers, work);
  context.parallel_for(workers, work);
}

// Hands tasks out in order, from one queue for each NUMA node. A task's home is the node that holds its data.
//
// Each queue is a counter that runs through all the tasks, and those with another home are skipped. So a planner may
// order its tasks by cost alone.
class TaskQueues {
 public:
  using HomeOf = FunctionRef<Index(Index task)>;

  TaskQueues(Index tasks, Index nodes, HomeOf home_of) : tasks_(tasks), nodes_(nodes), home_of_(home_of) {
    for (Index node = 0; node < nodes; ++node) queues_[node].next = 0;
  }

  // The next task of `own_node`, or else of another node. Once the tasks run out, it is a number past the last one.
  Index claim(Index own_node) {
    for (Index i = 0; i < nodes_; ++i) {
      const Index node = (own_node + i) % nodes_;
      Index& next = queues_[node].next;
      while (__atomic_load_n(&next, __ATOMIC_RELAXED) < tasks_) {  // Reading an empty queue leaves its line shared.
        const Index task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED);
        if (task < tasks_ && (nodes_ == 1 || home_of_(task) == node)) return task;
      }
    }
    return tasks_;
  }

 private:
  struct alignas(kHardwareLine) Queue {
    Index next;
  };

  Index tasks_;
  Index nodes_;
  HomeOf home_of_;
  Queue queues_[kMaxNodes];
};

// One worker's access to the queues.
class QueueReader {
 public:
  QueueReader(TaskQueues& queues, Index node) : queues_(queues), node_(node) {}

  // Reserves this worker's next task and returns it, so that its data can be prefetched.
  Index peek() {
    if (reserved_ < 0) reserved_ = queues_.claim(node_);
    return reserved_;
  }

  Index pop() {
    peek();
    return std::exchange(reserved_, -1);
  }

 private:
  TaskQueues& queues_;
  Index node_;
  Index reserved_ = -1;
};

// Calls work(queue, worker) once for each worker.
template <class Work>
void run_with_queue(const Context& context, Index tasks, Index workers, TaskQueues::HomeOf home_of, const Work& work) {
  if (tasks == 0) return;
  workers = min(workers, tasks);
  TaskQueues queues(tasks, context.nodes, home_of);
  run_workers(context, workers, [&](Index worker) {
    QueueReader queue(queues, node_of(worker, workers, context.nodes));
    work(queue, worker);
  });
}

// Calls run(task, worker) for each task. A free worker takes the next, so the tasks should be sorted longest first.
template <class Run>
void run_queued(const Context& context, Index tasks, Index workers, TaskQueues::HomeOf home_of, const Run& run) {
  run_with_queue(context, tasks, workers, home_of, [&](QueueReader& queue, Index worker) {
    for (Index task = queue.pop(); task < tasks; task = queue.pop()) run(task, worker);
  });
}

// The same, for tasks whose data is on no node in particular.
template <class Run>
void run_queued(const Context& context, Index tasks, Index workers, const Run& run) {
  run_queued(context, tasks, workers, [&](Index task) { return task % context.nodes; }, run);
}

// Gives each worker a contiguous range of tasks, with work stealing.
//
// A worker thus streams through one region of memory, and through the same one on every call. When it is done it steals
// from a few neighbours on its node, in case the system has delayed them. It steals from the end of their ranges, which
// does not disturb their streams.
class TaskRanges {
 public:
  TaskRanges(Index tasks, Index workers, Index nodes = 1) : tasks_(tasks), workers_(workers), nodes_(nodes) {
    for (Index w = 0; w < workers; ++w) ranges_[w] = {first_task(w + 1) - first_task(w), first_task(w + 1)};
  }

  // Calls run(task) until there is no task left for this worker.
  template <class Run>
  void drain(Index worker, const Run& run) {
    constexpr Index kNeighbours = 3;
    for (Index task = first_task(worker); decrement(ranges_[worker].unclaimed) >= 0; ++task) run(task);
    const Interval local = share_of_node(node_of(worker, workers_, nodes_), workers_, nodes_);
    for (Index i = 1; i <= min(local.size() - 1, kNeighbours); ++i) {
      Range& victim = ranges_[local.begin + (worker - local.begin + i) % local.size()];
      while (decrement(victim.unclaimed) >= 0) run(decrement(victim.end));
    }
  }

  static Index first_task(Index worker, Index tasks, Index workers) { return tasks * worker / workers; }
  [[nodiscard]] Index first_task(Index worker) const { return first_task(worker, tasks_, workers_); }

 private:
  // Its owner and thieves both claim a task by decrementing `unclaimed`, so they never take the same one.
  // The members are not std::atomic, whose constructor would write to all kMaxWorkers cache lines on every call.
  struct alignas(kHardwareLine) Range {
    Index unclaimed;
    Index end;
  };

  static Index decrement(Index& shared) { return __atomic_sub_fetch(&shared, 1, __ATOMIC_RELAXED); }

  Index tasks_;
  Index workers_;
  Index nodes_;
  Range ranges_[kMaxWorkers];
};

// Calls run(task, worker) for each task.
template <class Run>
void run_ranged(const Context& context, Index tasks, Index workers, const Run& run) {
  if (tasks == 0) return;
  workers = min(workers, tasks);
  TaskRanges ranges(tasks, workers, context.nodes);
  run_workers(context, workers, [&](Index worker) { ranges.drain(worker, [&](Index task) { run(task, worker); }); });
}

}  // namespace cpu_ops
