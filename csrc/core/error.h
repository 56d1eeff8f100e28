// How bad arguments are refused. Checks run before any kernel does, so a refused call has written nothing.
#pragma once

#include <sstream>
#include <stdexcept>

namespace cpu_ops {

// Reaches Python as a ValueError.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const char* op, const Parts&... parts) {
  std::ostringstream message;
  message << "cpu_ops." << op << ": ";
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

}  // namespace cpu_ops
