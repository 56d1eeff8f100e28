// The element types and array views that all of the C++ shares.
#pragma once

#include <cstddef>
#include <cstdint>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "cpu-ops needs a little-endian target");

namespace cpu_ops {

// The type of every size, stride and offset. Strides count elements, unless their name says bytes.
using Index = std::int64_t;

// Storage types. They have no arithmetic: kernels convert them to float32 as they load them.
enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};
enum class Float8E4M3 : std::uint8_t {};
enum class Float8E5M2 : std::uint8_t {};

enum class Dtype : std::uint8_t { kFloat32, kBFloat16, kFloat16 };
inline constexpr int kDtypes = 3;

static constexpr Index element_bytes(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// The line by which layouts and kernels count. Packed weights are stored in these, so it is the same on every CPU.
inline constexpr Index kCacheLine = 64;

// The line that the hardware moves between cores. Threads that write to the same one slow each other down.
#if defined(__powerpc64__) || (defined(__APPLE__) && defined(__aarch64__))
inline constexpr Index kHardwareLine = 128;
#else
inline constexpr Index kHardwareLine = 64;
#endif

// The B operand of every GEMM is stored as panels of this many columns, on every ISA. See contract/gemm.h.
inline constexpr Index kPanel = 16;

// A matrix in which the elements of a row are adjacent. If Element is std::byte, the stride still counts elements of
// the real type.
template <class Element>
struct Rows {
  Element* data = nullptr;
  Index stride = 0;
};

// A matrix with any strides.
struct Matrix {
  const std::byte* data = nullptr;
  Index row_stride = 0;
  Index column_stride = 0;
};

}  // namespace cpu_ops
