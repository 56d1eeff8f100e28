// To refuse an argument is to throw this error. All checks run before any kernel does, so a refused call has written
// nothing.
#pragma once

#include <sstream>
#include <stdexcept>

#include "contract/types.h"

namespace cpu_ops {

// Throws an error whose message is "cpu_ops.OP: " and then the parts. It reaches Python as a ValueError.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const char* op, const Parts&... parts) {
  std::ostringstream message;
  message << "cpu_ops." << op << ": ";
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

inline const char* name_of(Dtype dtype) {
  constexpr const char* kNames[kDtypes] = {"float32", "bfloat16", "float16"};
  return kNames[static_cast<int>(dtype)];
}

}  // namespace cpu_ops
