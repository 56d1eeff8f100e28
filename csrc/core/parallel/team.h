// Keeps one parallel region open for many operations.
//
// The leader runs a job as ordinary serial code, while the other threads wait at a mailbox each. When an operation asks
// for workers, run_workers() posts them to those mailboxes, in place of opening a region. So only the threads that get
// work are disturbed, and no cache line is written by more than two of them.
//
// Posts go down a tree, and the news that they are done comes back up it. A branch is the threads of one L3 cache:
//
//   leader ─┬─ 1 2 3 4 5 6 7               The leader heads its own branch.
//           ├─  8 ── 9 10 11 12 13 14 15   Thread 8 gets the workers of its whole branch, and passes them on.
//           └─ 16 ── 17 ...
//
// So only one line for each branch travels between L3 caches, which takes several times as long as within one.
#pragma once

#include <atomic>
#include <functional>

#include "core/parallel/workers.h"

namespace cpu_ops {

// The memory with which a thread will start its part of an operation.
using FirstRead = std::function<Prefetch(Index thread)>;

class Team {
 public:
  // Calls job() once, as the leader of all the context's threads. An exception that it throws is passed on.
  static void lead(const Context& context, FunctionRef<void()> job);

  // The team that the calling thread leads, or null.
  static Team* current();

  // Calls work(0) to work(workers - 1) and waits for them. Whoever posts a worker runs it too if a late thread has not
  // yet claimed it, so nobody waits for a thread that the system has not scheduled.
  void run(Index workers, FunctionRef<void(Index)> work);

  // From now on, a thread that has done its work prefetches this while it waits. It must outlive the team, or be null.
  void prefetch_when_idle(const FirstRead* next) { next_read_ = next; }

 private:
  enum class State : std::uint8_t { kIdle, kPosted, kRunning, kClosed };

  struct Post {
    FunctionRef<void(Index)>* work = nullptr;
    Index all_workers = 0;
    Interval workers;  // They are all in one branch.
    const FirstRead* next_read = nullptr;
  };

  // `post` is written only while the state is kIdle. Whoever turns kPosted to kRunning reads it.
  struct alignas(kHardwareLine) Mailbox {
    std::atomic<State> state = State::kIdle;
    Post post;
  };

  class Waiter;

  explicit Team(const Context& context);

  void serve(Index thread);
  void run_branch(const Post& post, Waiter& waiter);
  void run_if_posted(Mailbox& mailbox, Waiter& waiter);
  void send(const Post& post, Interval workers);
  void wait_for(const Post& post, Index worker, Waiter& waiter);
  [[nodiscard]] Interval branch_from(Index worker, Index workers) const;

  const Index threads_;
  const Index branch_threads_;
  Mailbox* mailboxes_;  // One for each thread.
  std::atomic<bool> has_leader_ = false;

  // Only the leader uses this. It has a line of its own, since all threads read the members above.
  alignas(kHardwareLine) const FirstRead* next_read_ = nullptr;
};

}  // namespace cpu_ops
