#include "torch/support/threads.h"

#include <pthread.h>
#include <torch/csrc/stable/ops.h>

#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>

#include "core/parallel/workers.h"

namespace cpu_ops {
namespace {

// A fork copies only the calling thread, so in the child that thread's OpenMP pool is gone, and its next parallel
// region would wait for ever. But OpenMP gives every thread a pool of its own. So in the child, the thread that forked
// passes its work to this new thread, whose pool is fresh.
class ForkHelperThread {
 public:
  ForkHelperThread() { std::thread(&ForkHelperThread::serve, this).detach(); }

  void run(std::packaged_task<void()> job) {
    std::future<void> done = job.get_future();
    {
      const std::scoped_lock lock(mutex_);
      job_ = std::move(job);
    }
    posted_.notify_one();
    done.get();
  }

 private:
  [[noreturn]] void serve() {
    for (std::unique_lock lock(mutex_);; job_ = {}) {
      posted_.wait(lock, [&] { return job_.valid(); });
      job_();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::packaged_task<void()> job_;
};

thread_local bool has_forked = false;
thread_local ForkHelperThread* helper = nullptr;  // Never freed, since its thread never ends.

[[maybe_unused]] const int watching_forks = pthread_atfork(nullptr, nullptr, [] {
  has_forked = true;
  helper = nullptr;
});

}  // namespace

void run_fork_safe(FunctionRef<void()> function) {
  if (!has_forked) return function();
  if (!helper) helper = new ForkHelperThread;
  helper->run(std::packaged_task<void()>(function));
}

void trust_openmp() { has_forked = false; }

// This wakes torch's whole team even if `count` is smaller, and the spare threads go straight to the barrier. Asking
// for a smaller team is worse: libgomp then ends the spare threads, and the next full region has to start and pin new
// ones.
void parallel_for(Index count, FunctionRef<void(Index)> work) {
  const Index threads = torch::stable::get_num_threads();
  run_fork_safe([&] {
    torch::stable::parallel_for(0, threads, 1, [&](Index begin, Index end) {
      for (Index i = first_worker_from(begin, count, threads); i < first_worker_from(end, count, threads); ++i) work(i);
    });
  });
}

}  // namespace cpu_ops
