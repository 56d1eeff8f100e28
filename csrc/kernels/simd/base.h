// Small tools for kernel code.
//
// Everything under tiles/ and isa/ lives in an unnamed namespace and calls no function of the standard
// library: the linker merges inline functions by name, and could hand a wide ISA's copy to a narrow CPU.
#pragma once

#include "contract/index.h"

#define CPU_OPS_INLINE [[gnu::always_inline]] inline
#define CPU_OPS_INLINE_LAMBDA __attribute__((always_inline))

// An array of vectors stays in registers only if every loop over it is unrolled whole.
#define CPU_OPS_UNROLL _Pragma("GCC unroll 32")
#define CPU_OPS_ROLLED _Pragma("GCC unroll 1")

namespace cpu_ops {
namespace {

inline constexpr float kInfinity = __builtin_inff();

template <class T>
inline constexpr Index kBytes = sizeof(T);

template <class T>
CPU_OPS_INLINE const T* as(const std::byte* bytes) {
  return reinterpret_cast<const T*>(bytes);
}

template <class T>
CPU_OPS_INLINE T* as(std::byte* bytes) {
  return reinterpret_cast<T*>(bytes);
}

template <class T>
CPU_OPS_INLINE const std::byte* as_bytes(const T* data) {
  return reinterpret_cast<const std::byte*>(data);
}

template <class T>
CPU_OPS_INLINE std::byte* as_writable_bytes(T* data) {
  return reinterpret_cast<std::byte*>(data);
}

template <class To, class From>
CPU_OPS_INLINE To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}

// Unaligned access.
template <class Value>
CPU_OPS_INLINE Value read(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
CPU_OPS_INLINE void write(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class T>
CPU_OPS_INLINE void copy(T* to, const T* from, Index count) {
  __builtin_memcpy(to, from, count * sizeof(T));
}

}  // namespace
}  // namespace cpu_ops
