// A machine of many cores in simulated time.
//
// Each worker of a parallel region is a coroutine with a clock of its own. Whenever one spends time, the worker whose
// clock is furthest behind goes on. So the core's real queues and work stealing see the order that they would see live.
#pragma once

#include <map>
#include <vector>

#include "core/context.h"

namespace simulator {

using cpu_ops::Index;

struct Hardware {
  Index cores = 1;
  Index nodes = 1;
  double core_bandwidth = 0;  // Bytes a second that one core can read. It gets half of that from another node.
  double node_bandwidth = 0;  // Bytes a second that one node's memory gives to all cores together.
  double barrier_seconds = 0;
};

// Where the time of some calls went. Work in a parallel region counts as its mean over all cores.
struct Account {
  double seconds = 0;
  double serial = 0;
  double barriers = 0;
  double staging = 0;     // Packing A, and its row scales.
  double arithmetic = 0;  // All other kernels, as if their operands were in the cache.
  double remote_bytes = 0;
  std::vector<double> bytes_by_node;
};

// There is one machine, since a Context and an ISA hold plain function pointers.
class Machine {
 public:
  static Machine& get();

  Hardware hardware;

  // Says that the memory from `start` up to the next placed address is on `node`.
  void place(const std::byte* start, Index node) { homes_[start] = node; }

  // Runs `calls`. The time that they take outside parallel regions and kernels is measured on this machine.
  Account run(cpu_ops::FunctionRef<void()> calls);

  static void parallel_for(Index count, cpu_ops::FunctionRef<void(Index)> work);

  // The running worker computes for `seconds`, and meanwhile reads `memory` if there is any.
  void compute(double seconds, const cpu_ops::Prefetch& memory = {});

  // The same for staging, which reads `bytes` of activations from other cores' caches.
  void stage(double seconds, Index bytes);

  // The address that the running worker last prefetched.
  const std::byte*& prefetched() { return running_->prefetched; }

 private:
  struct Worker {
    double clock = 0;
    Index node = 0;
    const std::byte* prefetched = nullptr;
  };

  void run_region(Index count, cpu_ops::FunctionRef<void(Index)> work);
  double time_of_arrival(const std::byte* data, Index bytes);
  void advance_to(double time);
  [[nodiscard]] double share_of_step(double seconds) const;

  std::map<const std::byte*, Index> homes_;
  std::vector<double> node_busy_until_;
  Account account_;
  double real_seconds_in_regions_ = 0;
  Worker leader_;
  Worker* running_ = &leader_;
};

// The real time that `call` takes.
double seconds_of(cpu_ops::FunctionRef<void()> call);

}  // namespace simulator
