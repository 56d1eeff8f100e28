#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>

#include "core/parallel/workers.h"

namespace simulator {
namespace {

class Coroutine {
 public:
  explicit Coroutine(std::function<void()> body) : body_(std::move(body)) {
    getcontext(&own_);
    own_.uc_stack = {.ss_sp = stack_.get(), .ss_size = kStackBytes};
    own_.uc_link = &scheduler;
    makecontext(&own_, enter, 0);
  }

  // Runs it until it yields or ends, and returns whether it has ended.
  bool resume() {
    current = this;
    swapcontext(&scheduler, &own_);
    return has_ended_;
  }

  static void yield() { swapcontext(&current->own_, &scheduler); }

 private:
  static void enter() {
    current->body_();
    current->has_ended_ = true;
  }

  static constexpr std::size_t kStackBytes = 1 << 18;
  static inline ucontext_t scheduler;
  static inline Coroutine* current = nullptr;

  std::function<void()> body_;
  std::unique_ptr<std::byte[]> stack_ = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
  ucontext_t own_ = {};
  bool has_ended_ = false;
};

}  // namespace

double seconds_of(cpu_ops::FunctionRef<void()> call) {
  const auto start = std::chrono::steady_clock::now();
  call();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

Machine& Machine::get() {
  static Machine machine;
  return machine;
}

Account Machine::run(cpu_ops::FunctionRef<void()> calls) {
  account_ = {.bytes_by_node = std::vector<double>(hardware.nodes)};
  node_busy_until_.assign(hardware.nodes, 0);
  leader_ = {};
  real_seconds_in_regions_ = 0;
  const double real_seconds = seconds_of(calls);
  account_.serial = real_seconds - real_seconds_in_regions_;
  account_.seconds = leader_.clock + account_.serial;
  return account_;
}

void Machine::parallel_for(Index count, cpu_ops::FunctionRef<void(Index)> work) {
  get().real_seconds_in_regions_ += seconds_of([&] { get().run_region(count, work); });
}

void Machine::run_region(Index count, cpu_ops::FunctionRef<void(Index)> work) {
  std::vector<Worker> workers(count);
  std::vector<std::unique_ptr<Coroutine>> coroutines;
  std::multimap<double, Index> by_clock;
  for (Index i = 0; i < count; ++i) {
    const Index core = cpu_ops::thread_of(i, count, hardware.cores);
    workers[i] = {leader_.clock, cpu_ops::node_of(core, hardware.cores, hardware.nodes)};
    coroutines.push_back(std::make_unique<Coroutine>([work, i] { work(i); }));
    by_clock.emplace(leader_.clock, i);
  }
  while (!by_clock.empty()) {
    const Index i = by_clock.extract(by_clock.begin()).mapped();
    running_ = &workers[i];
    if (!coroutines[i]->resume()) by_clock.emplace(running_->clock, i);
  }
  running_ = &leader_;
  leader_.clock = std::ranges::max(workers, {}, &Worker::clock).clock + hardware.barrier_seconds;
  account_.barriers += hardware.barrier_seconds;
}

// A node's memory serves its reads one after another, in the order in which they were asked for.
double Machine::time_of_arrival(const std::byte* data, Index bytes) {
  const Index home = std::prev(homes_.upper_bound(data))->second;
  const auto size = static_cast<double>(bytes);
  const bool is_remote = home != running_->node;
  account_.bytes_by_node[home] += size;
  account_.remote_bytes += is_remote ? size : 0;
  node_busy_until_[home] = std::max(node_busy_until_[home], running_->clock) + size / hardware.node_bandwidth;
  return std::max(node_busy_until_[home], running_->clock + size / hardware.core_bandwidth * (is_remote ? 2 : 1));
}

void Machine::compute(double seconds, const cpu_ops::Prefetch& memory) {
  account_.arithmetic += share_of_step(seconds);
  const double arrival = memory.data ? time_of_arrival(memory.data, memory.rows * memory.row_bytes) : 0;
  advance_to(std::max(running_->clock + seconds, arrival));
}

void Machine::stage(double seconds, Index bytes) {
  if (hardware.cores > 1) seconds = std::max(seconds, static_cast<double>(bytes) / hardware.core_bandwidth);
  account_.staging += share_of_step(seconds);
  advance_to(running_->clock + seconds);
}

double Machine::share_of_step(double seconds) const {
  return running_ == &leader_ ? seconds : seconds / static_cast<double>(hardware.cores);
}

void Machine::advance_to(double time) {
  running_->clock = time;
  if (running_ != &leader_) Coroutine::yield();
}

}  // namespace simulator
