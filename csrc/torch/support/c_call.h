// The C functions that Inductor's C++ wrapper and AOTInductor call, so as to skip torch's dispatcher.
//
// inductor_lowerings/_lowerings.py generates the calls. Every function has the same signature:
//
//   const char* cpu_ops_NAME(const char* release, const void* const* arguments);
//
// `release` identifies the build that generated the call. `arguments` points to each argument in turn: the op's `out`,
// if it has one, and then those of its schema. A tensor is an AtenTensorHandle, which is null if the tensor is absent.
// Any other optional value is a pointer, which is null likewise. The function returns null, or else the message of an
// error, which stays valid until the same thread's next error.
#pragma once

#include <type_traits>

#include "torch/support/argument.h"

namespace cpu_ops {

// Runs `op` if `release` is this build, shows it in torch's profiler, and turns an exception into a message.
const char* guarded_call(const char* name, const char* release, FunctionRef<void()> op) noexcept;

// A new reference to the tensor. The caller keeps its own.
Tensor borrow(AtenTensorHandle handle);

template <class T>
T from_c(const void* argument) {
  if constexpr (std::is_same_v<T, Tensor>) {
    return borrow(from_c<AtenTensorHandle>(argument));
  } else if constexpr (std::is_same_v<T, MaybeTensor>) {
    return from_c<AtenTensorHandle>(argument) ? T(from_c<Tensor>(argument)) : std::nullopt;
  } else if constexpr (requires { typename T::value_type; }) {
    const auto* const value = from_c<const typename T::value_type*>(argument);
    return value ? T(*value) : std::nullopt;
  } else if constexpr (std::is_same_v<T, ScalarType>) {
    return torch::stable::detail::to<ScalarType>(torch::stable::detail::from(from_c<std::int32_t>(argument)));
  } else {
    return *static_cast<const T*>(argument);
  }
}

template <class Result, class... Arguments>
const char* call_from_c(Result (*op)(Arguments...), const char* name, const char* release,
                        const void* const* arguments) {
  const auto call = [&]<std::size_t... kIndices>(std::index_sequence<kIndices...>) {
    op(from_c<std::remove_cvref_t<Arguments>>(arguments[kIndices])...);
  };
  return guarded_call(name, release, [&] { call(std::index_sequence_for<Arguments...>()); });
}

}  // namespace cpu_ops

// Exports `op` as cpu_ops_NAME. The profiler shows it under the name of its torch op.
#define CPU_OPS_EXPORT(name, op_name, op)                                                              \
  extern "C" [[gnu::visibility("default")]] const char* cpu_ops_##name(const char* release,            \
                                                                       const void* const* arguments) { \
    return call_from_c(op, "cpu_ops::" op_name, release, arguments);                                   \
  }
