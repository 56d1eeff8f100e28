// The element types and array views that every layer shares.
#pragma once

#include <cstddef>
#include <cstdint>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "cpu-ops needs a little-endian target");

namespace cpu_ops {

// Every size, stride and offset. Strides count elements unless their name says bytes.
using Index = std::int64_t;

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};
enum class Float8E4M3 : std::uint8_t {};
enum class Float8E5M2 : std::uint8_t {};

enum class Dtype : std::uint8_t { kFloat32, kBFloat16, kFloat16 };
inline constexpr int kDtypes = 3;

// The values are those of the `activation` argument of torch.ops.cpu_ops.linear, which takes the first kActivations.
// The last is for experts: g * sigmoid(1.702 g) * (up + 1), with g and |up| at most 7.
enum class Activation : std::uint8_t { kNone, kRelu, kSilu, kGelu, kGeluTanh, kClampedSwiglu };
inline constexpr int kActivations = 5;

inline constexpr Index kCacheLine = 64;

// The right-hand side of every product is cut into panels of this many columns, on every ISA.
inline constexpr Index kPanel = 16;

// Rows whose elements are adjacent.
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
