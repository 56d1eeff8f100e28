#include "core/step/step.h"

#include "core/parallel/team.h"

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
      while (next < calls.end && !calls_[next].opens_own_region) invoke(calls_[next++]);
    });
  }
}

}  // namespace cpu_ops
