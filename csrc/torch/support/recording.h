// Lets an op leave its prepared call in a Step, so that it can be replayed. cpu_ops/_replay drives this.
//
// A recorded call holds pointers and no tensors. Its recorder keeps the op's arguments alive.
#pragma once

#include <memory>

#include "core/step/step.h"
#include "torch/support/argument.h"

namespace cpu_ops {

struct StepSchedule;

struct Recording {
  Context context;  // As it was when the calls were prepared.
  Step step;
  std::vector<const void*> inputs;  // The data of the tensors that are filled before the step starts.
  std::vector<std::shared_ptr<StepSchedule>> schedules;  // Of its attention layers. See torch/ops/paged_call.h.
};

// Where the op that this thread runs next is to be recorded, or null.
inline thread_local Recording* active_recording = nullptr;

// Says that the running op cannot be replayed from its pointers, as when it has had to copy an argument.
inline void skip_recording() { active_recording = nullptr; }

// Runs `call`, which must own or copy all that it needs apart from the op's tensors.
// `first_read` may use what `call` owns.
template <class Call, class Read = std::nullptr_t>
void run_and_record(const char* name, Call call, const Read& first_read = nullptr) {
  call();
  if (!active_recording) return;
  // A std::function must be copyable, and a call that owns a Weight is not.
  const auto run = [shared = std::make_shared<Call>(std::move(call))] { (*shared)(); };
  active_recording->step.add_call({.name = name, .run = run, .first_read = first_read});
}

// The same for a call that starts threads by other means than ours.
inline void run_and_record_with_own_threads(const char* name, const std::function<void()>& call) {
  call();
  if (active_recording) active_recording->step.add_call({.name = name, .run = call, .opens_own_region = true});
}

// Whether the running op is being recorded, and all of these are inputs of the step.
inline bool are_recorded_inputs(Argument::Inputs arguments) {
  const auto is_input = [](const Argument* argument) {
    return std::ranges::count(active_recording->inputs, argument->bytes()) > 0;
  };
  return active_recording && std::ranges::all_of(arguments, is_input);
}

// Makes a replay run `check` before its first call. That is possible only if all that it reads is an input of the step.
template <class Check>
void record_check(Argument::Inputs reads, const Check& check) {
  if (are_recorded_inputs(reads)) active_recording->step.add_check(check);
}

}  // namespace cpu_ops
