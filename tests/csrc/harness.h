// Runs every test on every ISA that the CPU has. It needs no library, files or signals, so the same program
// links statically and runs under any emulator.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "core/context.h"

namespace cpu_ops::test {

bool add_test(const char* name, void (*body)(const Context&));

// Under an emulator, sweeps keep their edges and drop their larger cases.
bool quick();

// The same ISA, on another machine.
Context with_threads(Context context, Index threads);

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  ((message << parts << ' '), ...);
  throw std::runtime_error(message.str());
}

// The message with which `call` is refused.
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
