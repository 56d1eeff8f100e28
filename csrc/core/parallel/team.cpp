#include "core/parallel/team.h"

#include <exception>
#include <memory>
#include <thread>

namespace cpu_ops {
namespace {

thread_local Team* led_by_this_thread = nullptr;

// Where one cache serves many threads, or nothing is known, a tree still spares the leader most of the posts.
Index branch_threads_for(const Context& context) {
  constexpr Index kUsual = 8;
  constexpr Index kMost = 16;
  return context.threads_per_l3 > 1 && context.threads_per_l3 <= kMost ? context.threads_per_l3 : kUsual;
}

}  // namespace

// How one thread spends its time between two looks at a mailbox.
//
// Most waits last microseconds, so it first prefetches and then spins. After that the awaited thread has probably lost
// its core, perhaps to the waiting one, so it yields.
class Team::Waiter {
 public:
  explicit Waiter(Index thread) : thread_(thread) {}

  void start_waiting(const FirstRead* next_read) {
    area_ = next_read ? (*next_read)(thread_) : Prefetch{};
    prefetched_ = rounds_ = 0;
  }

  void wait() {
    if (prefetched_ < area_.row_bytes) return prefetch_some();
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
  static constexpr Index kMostRows = 16;

  // One more line of each row, since a kernel reads the rows side by side.
  void prefetch_some() {
    const std::uintptr_t column = reinterpret_cast<std::uintptr_t>(area_.data) + prefetched_;
    for (Index row = 0; row < min(area_.rows, kMostRows); ++row) {
      __builtin_prefetch(reinterpret_cast<const void*>(column + row * area_.stride_bytes), 0, 2);
    }
    prefetched_ += kHardwareLine;
  }

  Index thread_;
  Prefetch area_;
  Index prefetched_ = 0;  // The bytes of each row.
  Index rounds_ = 0;
};

Team::Team(const Context& context)
    : threads_(min(context.threads, kMaxWorkers)), branch_threads_(branch_threads_for(context)) {
  // These take 64 KiB, which is too much for a stack, and only those in use should be touched.
  thread_local const std::unique_ptr memory = std::make_unique<Mailbox[]>(kMaxWorkers);
  mailboxes_ = memory.get();
  for (Index thread = 1; thread < threads_; ++thread) mailboxes_[thread].state = State::kIdle;
}

Team* Team::current() { return led_by_this_thread; }

void Team::lead(const Context& context, FunctionRef<void()> job) {
  if (context.threads == 1) return job();
  Team team(context);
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
  for (Waiter waiter(thread);; waiter.wait()) {
    const State state = mailbox.state.load(std::memory_order_relaxed);
    if (state == State::kClosed) return;
    if (state == State::kPosted) run_if_posted(mailbox, waiter);
    // Context::parallel_for may have queued the leader behind this call, on the same thread.
    if (waiter.has_waited_long() && !has_leader_.load(std::memory_order_relaxed)) return;
  }
}

void Team::run(Index workers, FunctionRef<void(Index)> work) {
  const Post own = {&work, workers, branch_from(0, workers), next_read_};
  const auto for_other_branches = [&](const auto& visit) {
    for (Interval branch = own.workers; branch.end < workers;) visit(branch = branch_from(branch.end, workers));
  };
  Waiter waiter(0);
  for_other_branches([&](Interval branch) { send(own, branch); });
  run_branch(own, waiter);
  for_other_branches([&](Interval branch) { wait_for(own, branch.begin, waiter); });
}

// Runs the first of the post's workers, and has the other threads of the branch run the rest.
void Team::run_branch(const Post& post, Waiter& waiter) {
  const auto [first, end] = post.workers;
  for (Index worker = first + 1; worker < end; ++worker) send(post, {worker, worker + 1});
  (*post.work)(first);
  waiter.start_waiting(post.next_read);
  for (Index worker = first + 1; worker < end; ++worker) wait_for(post, worker, waiter);
}

void Team::run_if_posted(Mailbox& mailbox, Waiter& waiter) {
  State expected = State::kPosted;
  if (!mailbox.state.compare_exchange_strong(expected, State::kRunning, std::memory_order_acquire)) return;
  run_branch(mailbox.post, waiter);
  mailbox.state.store(State::kIdle, std::memory_order_release);
}

// Posts the same work for other workers, to the thread of the first of them.
void Team::send(const Post& post, Interval workers) {
  Mailbox& mailbox = mailboxes_[thread_of(workers.begin, post.all_workers, threads_)];
  mailbox.post = {post.work, post.all_workers, workers, post.next_read};
  mailbox.state.store(State::kPosted, std::memory_order_release);
}

void Team::wait_for(const Post& post, Index worker, Waiter& waiter) {
  Mailbox& mailbox = mailboxes_[thread_of(worker, post.all_workers, threads_)];
  if (mailbox.state.load(std::memory_order_relaxed) == State::kPosted) run_if_posted(mailbox, waiter);
  while (mailbox.state.load(std::memory_order_acquire) != State::kIdle) waiter.wait();
}

// The workers from `worker` to the end of its branch.
Interval Team::branch_from(Index worker, Index workers) const {
  const Index end_thread = round_up(thread_of(worker, workers, threads_) + 1, branch_threads_);
  return {worker, min(workers, first_worker_from(end_thread, workers, threads_))};
}

}  // namespace cpu_ops
