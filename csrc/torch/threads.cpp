#include "torch/threads.h"

#include <pthread.h>
#include <torch/csrc/stable/ops.h>

#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>

namespace cpu_ops {
namespace {

// OpenMP's threads do not survive a fork, and the thread that forked would wait for them for ever. But every thread
// has a pool of its own, so in the child that one hands its regions to a new thread.
class Deputy {
 public:
  Deputy() { std::thread(&Deputy::serve, this).detach(); }

  void run(std::packaged_task<void()> region) {
    std::future<void> done = region.get_future();
    {
      const std::scoped_lock lock(mutex_);
      region_ = std::move(region);
    }
    posted_.notify_one();
    done.get();
  }

 private:
  [[noreturn]] void serve() {
    for (std::unique_lock lock(mutex_);; region_ = {}) {
      posted_.wait(lock, [&] { return region_.valid(); });
      region_();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::packaged_task<void()> region_;
};

thread_local bool has_forked = false;
thread_local Deputy* deputy = nullptr;  // Lasts as long as the process.

[[maybe_unused]] const int watching_forks = pthread_atfork(nullptr, nullptr, [] {
  has_forked = true;
  deputy = nullptr;
});

}  // namespace

void parallel_for(Index count, const std::function<void(Index)>& work) {
  const auto region = [&] {
    torch::stable::parallel_for(0, count, 1, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) work(i);
    });
  };
  if (!has_forked) return region();
  if (!deputy) deputy = new Deputy;
  deputy->run(std::packaged_task<void()>(region));
}

}  // namespace cpu_ops
