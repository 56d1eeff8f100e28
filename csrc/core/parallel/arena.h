// Divides a workspace into arrays.
#pragma once

#include "contract/index.h"

namespace cpu_ops {

// Each array starts on a cache line, so that no two threads write to the same line. The memory is not initialised.
//
// An arena with no memory returns null pointers, and only counts. So the code that lays a workspace out also measures
// it, and the two cannot disagree.
class Arena {
 public:
  explicit Arena(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(Index count) {
    std::byte* const array = memory_ ? memory_ + used_ : nullptr;
    used_ += round_up(count * static_cast<Index>(sizeof(T)), kHardwareLine);
    return reinterpret_cast<T*>(array);
  }

  [[nodiscard]] Index used() const { return used_; }

 private:
  std::byte* memory_;
  Index used_ = 0;
};

// The bytes that the constructor Layout(Arena&, arguments...) takes from its arena.
template <class Layout, class... Arguments>
Index bytes_of(const Arguments&... arguments) {
  Arena arena;
  [[maybe_unused]] const Layout layout(arena, arguments...);
  return arena.used();
}

}  // namespace cpu_ops
