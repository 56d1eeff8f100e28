// Lets an op leave its prepared call in a Step, so that it can be replayed. cpu_ops/_replay drives this.
//
// A recorded call holds pointers and no tensors. Its recorder keeps the op's arguments alive.
#pragma once

#include <memory>

#include "core/step/step.h"
#include "torch/support/argument.h"

namespace cpu_ops {

struct Recording {
  Context context;  // As it was when the calls were prepared.
  Step step;
  std::vector<const void*> inputs;  // The data of the tensors that are filled before the step starts.
};

// Where the op that this thread runs next is to be recorded, or null.
inline thread_local Recording* active_recording = nullptr;

// Says that the running op cannot be replayed from its pointers, as when it has had to copy an argument.
inline void skip_recording() { active_recording = nullptr; }

// Runs `call`, which must own or copy all that it needs apart from the op's tensors.
template <class Call>
void run_and_record(const char* name, Call call) {
  call();
  if (!active_recording) return;
  // A std::function must be copyable, and a call that owns a Weight is not.
  active_recording->step.add_call({name, [shared = std::make_shared<Call>(std::move(call))] { (*shared)(); }});
}

// Makes a replay run `check` before its first call. That is possible only if all that it reads is an input of the step.
template <class Check>
void record_check(Argument::Inputs reads, const Check& check) {
  if (!active_recording) return;
  const auto is_input = [](const Argument* argument) {
    return std::ranges::count(active_recording->inputs, argument->bytes()) > 0;
  };
  if (std::ranges::all_of(reads, is_input)) active_recording->step.add_check(check);
}

}  // namespace cpu_ops
