// The compressed format: packed bfloat16 in 12 bits an element, without loss. See contract/formats/compressed.h.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "contract/formats/compressed.h"
#include "core/weights/weight.h"

namespace cpu_ops::compressed {

using HighBytes = std::array<std::uint8_t, kTableSize>;

// Compresses in two steps, since the size of the result depends on the values.
class Compressor {
 public:
  // Packs weight[N, K] into `scratch`, which has packed::size_bytes() and must outlive this object. Then it chooses the
  // table of high bytes, and counts the outliers.
  Compressor(const Context& context, const WeightShape& shape, const Matrix& weight, std::byte* scratch);

  // The bytes that write() fills, or nothing if there are too many outliers for compression to pay.
  [[nodiscard]] std::optional<Index> size_bytes() const;

  // `out` must be zeroed.
  void write(std::byte* out) const;

 private:
  void choose_table();
  void count_outliers();
  [[nodiscard]] std::span<const std::uint16_t> elements_of(Index first_panel, Index panels) const;
  Outlier* write_panel(Index panel, std::byte* band, Outlier* outliers) const;

  const Context& context_;
  WeightShape shape_;
  Rows<const std::uint16_t> panels_;
  Index bands_;
  Index workers_;
  HighBytes table_ = {};
  std::array<std::uint8_t, 256> index_of_ = {};  // A high byte's index in the table, or kTableSize if it is not there.
  std::vector<Index> first_outlier_;             // Of each band, and then the total.
  Index outlier_capacity_ = 0;
};

}  // namespace cpu_ops::compressed
