#include "weights.h"

#include <algorithm>
#include <cstring>

#include "core/weights/compressed.h"
#include "core/weights/header.h"
#include "core/weights/packed.h"

namespace cpu_ops::test {
namespace {

// Opens a weight of which only the header exists. Opening reads no more than that, and the weight keeps no pointer to
// the header's fields. Both formats' headers are a LayoutId followed by `fields`.
template <class Fields>
std::unique_ptr<Weight> open_header(const Context& context, const char* magic, const Fields& fields, Index size,
                                    Dtype dtype) {
  alignas(kCacheLine) static std::byte header[2 * kCacheLine];
  const LayoutId id(magic, context);
  std::memcpy(header, &id, sizeof id);
  std::memcpy(header + sizeof id, &fields, sizeof fields);
  return open_weight(context, "test", {header, static_cast<std::size_t>(size)}, dtype);
}

}  // namespace

StoredWeight::StoredWeight(const Context& context, Dtype dtype, Index size, FunctionRef<void(std::byte*)> write)
    : size_(size), memory_(std::make_unique<Guarded>(size)) {
  std::ranges::fill(bytes(), std::byte{0});
  write(memory_->data());
  weight_ = open_weight(context, "test", bytes(), dtype);
}

StoredWeight StoredWeight::packed(const Context& context, const WeightShape& shape, const Matrix& values) {
  const Index size = packed::size_bytes(context, shape);
  return {context, shape.dtype, size, [&](std::byte* out) {
            std::memset(out, 0xff, size);  // This format must not need zeroed memory.
            packed::pack(context, shape, values, out);
          }};
}

StoredWeight StoredWeight::quantized(const Context& context, Dtype dtype, const quantized::Scheme& scheme,
                                     quantized::Arrays<const std::byte> arrays) {
  return {context, dtype, quantized::size_bytes(context, "test", scheme),
          [&](std::byte* out) { quantized::pack_arrays(context, scheme, arrays, out); }};
}

StoredWeight StoredWeight::blocks(const Context& context, Dtype dtype, const quantized::Scheme& scheme,
                                  const std::byte* blocks) {
  return {context, dtype, quantized::size_bytes(context, "test", scheme),
          [&](std::byte* out) { quantized::pack_blocks(context, scheme, blocks, nullptr, out); }};
}

std::optional<StoredWeight> StoredWeight::compressed(const Context& context, const WeightShape& shape,
                                                     const Matrix& values) {
  const Guarded scratch(packed::size_bytes(context, shape));
  const compressed::Compressor compressor(context, shape, values, scratch.data());
  const std::optional size = compressor.size_bytes();
  if (!size) return std::nullopt;
  return StoredWeight(context, shape.dtype, *size, [&](std::byte* out) { compressor.write(out); });
}

Buffer compressible_values(Index count, Index rarity, std::uint32_t outlier_bits) {
  const Buffer values(Dtype::kBFloat16, count);
  for (Index i = 0; i < count; ++i) {
    const auto bits = static_cast<std::uint32_t>((random_value() + 1) * 0x8000);
    const bool is_outlier = i % rarity == 0 || i == count - 1;
    // These have 14 high bytes, which leaves room in the table for the zeros that pad a panel.
    const std::uint32_t common = (bits & 0x8000) | std::max(0x3900U, (bits & 0x07ff) | 0x3800);
    values.set_bits(i, is_outlier ? bits & outlier_bits : common);
  }
  return values;
}

std::unique_ptr<Weight> weight_for_planning(const Context& context, const WeightShape& shape) {
  const Index fields[] = {static_cast<Index>(shape.dtype), shape.n, shape.k};
  return open_header(context, "cpu-ops1", fields, packed::size_bytes(context, shape), shape.dtype);
}

std::unique_ptr<Weight> weight_for_planning(const Context& context, Dtype dtype, const quantized::Scheme& scheme) {
  return open_header(context, "cpu-opsQ", scheme, quantized::size_bytes(context, "test", scheme), dtype);
}

}  // namespace cpu_ops::test
