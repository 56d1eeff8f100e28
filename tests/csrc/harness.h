// Runs every test on every ISA that the CPU has. It needs no library, files or signals, so the same program
// links statically and runs under any emulator.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "core/context.h"

namespace cpu_ops::test {

bool add_test(const char* name, void (*body)(const Context&));

// True under an emulator. Sweeps then keep their edge cases and drop their larger ones.
bool quick();

Context with_threads(Context context, Index threads);

// A context whose workers all run on the calling thread, from the last to the first.
Context without_threads(Context context);

// Seeded random numbers. `between` includes both ends, and `up_to` gives small numbers as often as large ones.
Index between(Index low, Index high);
Index up_to(Index high);

// A record in which every entry is random, and most are far from any that a CPU would have.
Tuning random_tuning();

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  ((message << parts << ' '), ...);
  throw std::runtime_error(message.str());
}

// The message with which `call` is refused, or an empty string if it is not.
template <class Call>
std::string refusal(const Call& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "";
}

}  // namespace cpu_ops::test

#define TEST(name)                                                  \
  void name(const Context&);                                        \
  [[maybe_unused]] const bool name##_added = add_test(#name, name); \
  void name([[maybe_unused]] const Context& context)

// Further arguments are printed if the check fails.
#define CHECK(condition, ...) \
  ((condition) ? void() : fail(__FILE__, __LINE__, "failed:", #condition __VA_OPT__(, ) __VA_ARGS__))
