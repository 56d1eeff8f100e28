// How many workers an operation gets, and where they run.
//
// A worker is one call of an operation's parallel function, and its number selects its scratch memory. Workers are
// spread evenly over the threads, and the threads are divided evenly among the NUMA nodes, both in order. So an
// operation with few workers still has the memory bandwidth of every node, and its first nth of them is on node 0.
#pragma once

#include "core/context.h"

namespace cpu_ops {

// As many CPUs as Linux's cpu_set_t holds.
inline constexpr Index kMaxWorkers = 1024;

// How many workers to wake for `work`, if waking one pays only for at least `work_per_worker`.
inline Index workers_for(const Context& context, Index work, Index work_per_worker) {
  return clamp(work / work_per_worker, 1, min(context.threads, kMaxWorkers));
}

inline Index thread_of(Index worker, Index workers, Index threads) { return worker * threads / workers; }

// The first worker that runs on `thread` or on a later one.
inline Index first_worker_from(Index thread, Index workers, Index threads) {
  return ceil_div(thread * workers, threads);
}

// The node of item `index` of `count`, for anything that is divided evenly: workers, a weight's columns, or KV heads.
inline Index node_of(Index index, Index count, Index nodes) { return index * nodes / count; }

// The items that node_of() gives to `node`.
inline Interval share_of_node(Index node, Index count, Index nodes) {
  return {ceil_div(node * count, nodes), ceil_div((node + 1) * count, nodes)};
}

}  // namespace cpu_ops
