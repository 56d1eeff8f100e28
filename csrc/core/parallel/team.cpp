#include "core/parallel/team.h"

#include <exception>
#include <memory>
#include <thread>

namespace cpu_ops {
namespace {

thread_local Team* led_by_this_thread = nullptr;

// Waits in a loop. Most waits last microseconds, so it spins at first. After that the awaited thread has probably lost
// its core, perhaps to the waiting one, so it yields.
class Backoff {
 public:
  void wait() {
    if (++rounds_ > kSpins) return std::this_thread::yield();
#if defined(__x86_64__)
    asm volatile("pause");
#elif defined(__aarch64__)
    asm volatile("isb");  // On Neoverse, `yield` takes no time at all.
#endif
  }

  [[nodiscard]] bool has_waited_long() const { return rounds_ > 2 * kSpins; }

 private:
  static constexpr Index kSpins = 1 << 11;
  Index rounds_ = 0;
};

}  // namespace

Team::Team(Index threads) : threads_(threads) {
  // These take 64 KiB, which is too much for a stack, and only those in use should be touched.
  thread_local const std::unique_ptr memory = std::make_unique<Mailbox[]>(kMaxWorkers);
  mailboxes_ = memory.get();
  for (Index thread = 1; thread < threads; ++thread) mailboxes_[thread].state = State::kIdle;
}

Team* Team::current() { return led_by_this_thread; }

void Team::lead(const Context& context, FunctionRef<void()> job) {
  if (context.threads == 1) return job();
  Team team(min(context.threads, kMaxWorkers));
  std::exception_ptr error;
  context.parallel_for(team.threads_, [&](Index thread) {
    if (thread > 0) return team.serve(thread);
    team.has_leader_.store(true, std::memory_order_relaxed);
    led_by_this_thread = &team;
    try {
      job();
    } catch (...) {
      error = std::current_exception();
    }
    led_by_this_thread = nullptr;
    for (Index i = 1; i < team.threads_; ++i) team.mailboxes_[i].state.store(State::kClosed, std::memory_order_relaxed);
  });
  if (error) std::rethrow_exception(error);
}

void Team::serve(Index thread) {
  Mailbox& mailbox = mailboxes_[thread];
  for (Backoff backoff;; backoff.wait()) {
    const State state = mailbox.state.load(std::memory_order_relaxed);
    if (state == State::kClosed) return;
    if (state == State::kPosted) {
      mailbox.run_if_posted();
      backoff = {};
    }
    // Context::parallel_for may have queued the leader behind this call, on the same thread.
    if (backoff.has_waited_long() && !has_leader_.load(std::memory_order_relaxed)) return;
  }
}

void Team::Mailbox::run_if_posted() {
  State expected = State::kPosted;
  if (!state.compare_exchange_strong(expected, State::kRunning, std::memory_order_acquire)) return;
  (*work)(worker);
  state.store(State::kIdle, std::memory_order_release);
}

void Team::run(Index workers, FunctionRef<void(Index)> work) {
  const auto mailbox_of = [&](Index worker) -> Mailbox& { return mailboxes_[thread_of(worker, workers, threads_)]; };
  for (Index worker = 1; worker < workers; ++worker) {
    Mailbox& mailbox = mailbox_of(worker);
    mailbox.work = &work;
    mailbox.worker = worker;
    mailbox.state.store(State::kPosted, std::memory_order_release);
  }
  work(0);
  for (Index worker = 1; worker < workers; ++worker) {
    Mailbox& mailbox = mailbox_of(worker);
    if (mailbox.state.load(std::memory_order_relaxed) == State::kPosted) mailbox.run_if_posted();
    for (Backoff backoff; mailbox.state.load(std::memory_order_acquire) != State::kIdle;) backoff.wait();
  }
}

}  // namespace cpu_ops
