// Macros and small helpers for all kernel code.
//
// Code under kernels/ and isa/ keeps these rules:
//
// - It never allocates, starts a thread, throws, or touches memory outside its arguments.
// - It is in an unnamed namespace, and calls no function of the standard library. It is compiled once for each ISA,
//   and the linker keeps only one copy of an inline function that has external linkage. If that were the AVX-512 copy,
//   it would crash an older CPU. This is why bit_cast and copy are defined again here.
// - It has no static initialisers, since those would run on every CPU when the library is loaded.
// - It calls fma() where it wants a fused multiply-add. The build has -ffp-contract=off, so that the bits of a result
//   do not depend on what the compiler chooses to fuse.
//
// Template parameters are named alike throughout. V is an ISA's vector type (see vector.h), and T the element type of
// the data in memory.
#pragma once

#include "contract/index.h"

#define CPU_OPS_INLINE [[gnu::always_inline]] inline
#define CPU_OPS_INLINE_LAMBDA __attribute__((always_inline))

// GCC keeps an array of vectors in registers only if every loop over it is fully unrolled, including those that clear
// and store it.
#define CPU_OPS_UNROLL _Pragma("GCC unroll 32")

// For a short remainder loop, which is not worth the size of unrolled code.
#define CPU_OPS_ROLLED _Pragma("GCC unroll 1")

// On x86, GCC tries to give one register to all the values of an inlined variable, such as the `sum` of a dot product.
// In a loop that starts and finishes its accumulators too, that makes it spill them.
#if defined(__x86_64__) && !defined(__clang__)
#define CPU_OPS_SEPARATE_VALUES [[gnu::optimize("no-tree-coalesce-vars")]]
#else
#define CPU_OPS_SEPARATE_VALUES
#endif

namespace cpu_ops {
namespace {

inline constexpr float kInfinity = __builtin_inff();

// Floats of this size are 1 apart. So adding it rounds to the nearest integer, with ties to even, and leaves that
// integer's two's complement in the low bits of the sum.
inline constexpr float kIntegerRounder = 0x1.8p23F;

// sizeof(T) as a signed number.
template <class T>
inline constexpr Index kBytes = sizeof(T);

// The contract passes data of any dtype as bytes. These four casts convert to and from typed pointers.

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

// read() and write() load and store a value of any type, at an address that need not be aligned.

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
