// The ops that build a Step and replay it. Python knows a step by a number.
#include <torch/csrc/stable/library.h>

#include <array>
#include <map>
#include <mutex>

#include "torch/support/profiler.h"
#include "torch/support/recording.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

class Recordings {
 public:
  Index add(Recording recording) {
    const std::scoped_lock lock(mutex_);
    by_number_[++last_] = std::move(recording);
    return last_;
  }

  Recording& operator[](Index number) {
    const std::scoped_lock lock(mutex_);
    const auto found = by_number_.find(number);
    if (found == by_number_.end()) refuse("replay", "there is no step ", number);
    return found->second;
  }

  void erase(Index number) {
    const std::scoped_lock lock(mutex_);
    by_number_.erase(number);
  }

 private:
  std::mutex mutex_;
  std::map<Index, Recording> by_number_;
  Index last_ = 0;
};

Recordings recordings;

Index step_new(const std::vector<Index>& input_addresses) {
  Recording recording = {.context = current_context()};
  for (const Index address : input_addresses) recording.inputs.push_back(reinterpret_cast<const void*>(address));
  return recordings.add(std::move(recording));
}

void step_delete(Index number) { recordings.erase(number); }

void step_begin_op(Index number) { active_recording = &recordings[number]; }

// Returns how many calls the step now has. That is no more than before if the op could not be recorded.
Index step_end_op(Index number) {
  active_recording = nullptr;
  return recordings[number].step.calls();
}

// A kernel of Inductor's is a C function whose arguments are all pointers or 64-bit integers, which every ABI that we
// support passes alike. So one caller for each number of arguments serves them all.
constexpr std::size_t kMaxKernelArguments = 64;

template <std::size_t... kIndices>
void call_kernel(Index address, [[maybe_unused]] const Index* arguments, std::index_sequence<kIndices...> /*indices*/) {
  reinterpret_cast<void (*)(decltype(Index{kIndices})...)>(address)(arguments[kIndices]...);
}

constexpr auto kKernelCallers = []<std::size_t... kCounts>(std::index_sequence<kCounts...>) {
  return std::array{+[](Index address, const Index* arguments) {
    call_kernel(address, arguments, std::make_index_sequence<kCounts>());
  }...};
}(std::make_index_sequence<kMaxKernelArguments + 1>());

// Returns how many calls the step now has, as step_end_op does.
Index step_add_kernel(Index number, Index address, std::vector<Index> arguments, bool opens_own_region) {
  Step& step = recordings[number].step;
  if (arguments.size() <= kMaxKernelArguments) {
    auto run = [address, arguments = std::move(arguments)] {
      kKernelCallers[arguments.size()](address, arguments.data());
    };
    step.add_call({"cpu_ops::inductor_kernel", std::move(run), opens_own_region});
  }
  return step.calls();
}

// Runs calls [begin, end). With `check`, the step's checks come first.
void replay(Index number, Index begin, Index end, bool check, bool profile) {
  const Recording& recording = recordings[number];
  const Step& step = recording.step;
  if (begin < 0 || end > step.calls()) {
    refuse("replay", "calls ", begin, " to ", end, " were asked for, but the step has ", step.calls());
  }
  if (check) step.check();
  step.run(recording.context, {begin, end}, [&](const Step::Call& call) {
    std::optional<ProfilerScope> scope;
    if (profile) scope.emplace(call.name);
    call.run();
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def("_step_new(int[] input_addresses) -> int");
  m.def("_step_delete(int step) -> ()");
  m.def("_step_begin_op(int step) -> ()");
  m.def("_step_end_op(int step) -> int");
  m.def("_step_add_kernel(int step, int address, int[] arguments, bool opens_own_region) -> int");
  m.def("_replay(int step, int begin, int end, bool check, bool profile) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) {
  m.impl("_step_new", TORCH_BOX(&step_new));
  m.impl("_step_delete", TORCH_BOX(&step_delete));
  m.impl("_step_begin_op", TORCH_BOX(&step_begin_op));
  m.impl("_step_end_op", TORCH_BOX(&step_end_op));
  m.impl("_step_add_kernel", TORCH_BOX(&step_add_kernel));
  m.impl("_replay", TORCH_BOX(&replay));
}

}  // namespace cpu_ops
