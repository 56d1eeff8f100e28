// Keeps one parallel region open for many operations.
//
// The leader runs a job as ordinary serial code, while the other threads wait at a mailbox each. When an operation asks
// for workers, run_workers() posts them to those mailboxes, in place of opening a region. So only the threads that get
// work are disturbed, and no cache line is written by more than two of them.
#pragma once

#include <atomic>

#include "core/parallel/workers.h"

namespace cpu_ops {

class Team {
 public:
  // Calls job() once, as the leader of all the context's threads. An exception that it throws is passed on.
  static void lead(const Context& context, FunctionRef<void()> job);

  // The team that the calling thread leads, or null.
  static Team* current();

  // Calls work(0) to work(workers - 1) and waits for them. The leader runs any that a late thread has not yet claimed,
  // so it never waits for a thread that the system has not scheduled.
  void run(Index workers, FunctionRef<void(Index)> work);

 private:
  enum class State : std::uint8_t { kIdle, kPosted, kRunning, kClosed };

  // The leader writes `work` and `worker` only while the state is kIdle. Whoever turns kPosted to kRunning reads them.
  struct alignas(kCacheLine) Mailbox {
    std::atomic<State> state = State::kIdle;
    const FunctionRef<void(Index)>* work = nullptr;
    Index worker = 0;

    void run_if_posted();
  };

  explicit Team(Index threads);

  void serve(Index thread);

  Index threads_;
  std::atomic<bool> has_leader_ = false;
  Mailbox* mailboxes_;  // One for each thread.
};

}  // namespace cpu_ops
