// A step of a model as a list of prepared calls, which can run again and again on the same memory.
#pragma once

#include <functional>
#include <vector>

#include "core/parallel/team.h"

namespace cpu_ops {

class Step {
 public:
  struct Call {
    const char* name;
    std::function<void()> run;

    // Whether it starts threads by other means than run_workers(), and needs them. Inside a Team it would get none.
    bool opens_own_region = false;

    // Empty unless it is known before the call runs, as a linear layer's first weights are.
    FirstRead first_read = nullptr;
  };

  // Is given each call in turn, and must run it. This is where a profiler goes.
  using Invoke = FunctionRef<void(const Call&)>;

  // A check looks at inputs of the whole step, such as block tables, and throws if a call would refuse them. It
  // may also leave what it has worked out for the calls, as attention does with its schedule.
  void add_check(std::function<void()> check) { checks_.push_back(std::move(check)); }
  void add_call(Call call) { calls_.push_back(std::move(call)); }

  [[nodiscard]] Index calls() const { return std::ssize(calls_); }

  // Runs every check, so that bad inputs are refused before the first call writes anything.
  void check() const;

  // Runs some of the calls in order. They share one parallel region, except for those that open their own.
  void run(const Context& context, Interval calls, Invoke invoke) const;

 private:
  [[nodiscard]] const FirstRead* first_read_after(Index call) const;

  std::vector<std::function<void()>> checks_;
  std::vector<Call> calls_;
};

}  // namespace cpu_ops
