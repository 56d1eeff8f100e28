#include "core/step/step.h"

#include <algorithm>

namespace cpu_ops {

void Step::check() const {
  for (const auto& check : checks_) check();
}

void Step::run(const Context& context, Interval calls, Invoke invoke) const {
  for (Index next = calls.begin; next < calls.end;) {
    if (calls_[next].opens_own_region) {
      invoke(calls_[next++]);
      continue;
    }
    Team::lead(context, [&] {
      for (; next < calls.end && !calls_[next].opens_own_region; ++next) {
        if (Team* const team = Team::current()) team->prefetch_when_idle(first_read_after(next));
        invoke(calls_[next]);
      }
    });
  }
}

// The calls in between are short, such as a norm, or have only a few workers. Prefetching past an MoE would be wasted,
// since its experts push all else out of the cache, but costs only the time of a wait.
const FirstRead* Step::first_read_after(Index call) const {
  const auto found =
      std::find_if(calls_.begin() + call + 1, calls_.end(), [](const Call& x) { return !!x.first_read; });
  return found == calls_.end() ? nullptr : &found->first_read;
}

}  // namespace cpu_ops
