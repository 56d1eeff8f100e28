// Weights in each format, stored between guard pages.
#pragma once

#include <memory>
#include <optional>

#include "buffer.h"
#include "core/weights/quantized.h"

namespace cpu_ops::test {

// Owns the bytes of a packed weight, and the Weight that views them.
class StoredWeight {
 public:
  static StoredWeight packed(const Context& context, const WeightShape& shape, const Matrix& values);
  static StoredWeight quantized(const Context& context, Dtype dtype, const quantized::Scheme& scheme,
                                quantized::Arrays<const std::byte> arrays);
  static StoredWeight blocks(const Context& context, Dtype dtype, const quantized::Scheme& scheme,
                             const std::byte* blocks);

  // Returns nothing if the weight does not shrink enough.
  static std::optional<StoredWeight> compressed(const Context& context, const WeightShape& shape, const Matrix& values);

  [[nodiscard]] const Weight* get() const { return weight_.get(); }
  [[nodiscard]] std::span<std::byte> bytes() const { return {memory_->data(), memory_->data() + size_}; }

 private:
  // Gives `write` zeroed memory, and opens what it wrote.
  StoredWeight(const Context& context, Dtype dtype, Index size, FunctionRef<void(std::byte*)> write);

  Index size_;
  std::unique_ptr<Guarded> memory_;
  std::unique_ptr<Weight> weight_;
};

// bfloat16 values with few different high bytes, so that they compress. One in `rarity` is instead any pattern of the
// bits in `outlier_bits`.
Buffer compressible_values(Index count, Index rarity = 701, std::uint32_t outlier_bits = 0xbfff);

// A weight of any size that has no memory, for tests that only plan. It acts like a packed weight.
std::unique_ptr<Weight> weight_for_planning(const Context& context, const WeightShape& shape);

// The same for the quantised format.
std::unique_ptr<Weight> weight_for_planning(const Context& context, Dtype dtype, const quantized::Scheme& scheme);

}  // namespace cpu_ops::test
