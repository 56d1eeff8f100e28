// What an operation runs on: kernels, threads and scratch memory. The core owns none of them.
#pragma once

#include <functional>

#include "contract/index.h"
#include "contract/isa.h"
#include "core/cpu.h"

namespace cpu_ops {

struct Interval {
  Index begin = 0;
  Index end = 0;

  [[nodiscard]] Index size() const { return end - begin; }
};

struct Context {
  const Isa* isa = nullptr;
  Caches caches;
  Index threads = 1;

  // Calls work(0) to work(count - 1), on as many threads as it has. They may all run on the caller's.
  void (*parallel_for)(Index count, const std::function<void(Index)>& work) = nullptr;

  // Memory that starts on a cache line, and lasts until this thread's next request.
  std::byte* (*workspace)(Index bytes) = nullptr;

  // An operation stops once its arguments have passed, and another provider does the work.
  bool checks_only = false;

  [[nodiscard]] const Kernels& kernels(Dtype dtype) const { return isa->kernels[static_cast<int>(dtype)]; }
};

// Deals a workspace out in pieces that each start on a cache line.
class Arena {
 public:
  // With no memory it only adds the pieces up.
  explicit Arena(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(Index count) {
    std::byte* const piece = memory_ ? memory_ + used_ : nullptr;
    used_ += round_up(count * static_cast<Index>(sizeof(T)), kCacheLine);
    return reinterpret_cast<T*>(piece);
  }

  [[nodiscard]] Index used() const { return used_; }

 private:
  std::byte* memory_;
  Index used_ = 0;
};

// The size of a Scratch that takes its pieces from an Arena as it is constructed.
template <class Scratch, class... Arguments>
Index scratch_bytes(const Arguments&... arguments) {
  Arena arena;
  [[maybe_unused]] const Scratch scratch(arena, arguments...);
  return arena.used();
}

}  // namespace cpu_ops
