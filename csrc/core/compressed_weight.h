// A packed bfloat16 weight in 12 bits an element. contract/compressed.h has the format of its panels.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "core/packed_weight.h"

namespace cpu_ops {

using HighBytes = std::array<std::uint8_t, kTableSize>;

struct CompressedWeight {
  WeightShape shape;
  const std::uint8_t* table = nullptr;
  Rows<const std::byte> panels;
  const std::uint32_t* first_miss = nullptr;  // Of each panel, and then the end of the last one's.
  std::span<const std::uint32_t> misses;      // An element's place in its panel, above its high byte. In rising order.

  [[nodiscard]] Prefetch memory_of(Interval some_panels, Interval depth) const {
    return {panels.data + some_panels.begin * panels.stride + depth.begin / kUnitDepth * kUnitBytes,
            ceil_div(depth.size(), kUnitDepth) * kUnitBytes, some_panels.size(), panels.stride};
  }

  // Fills whole units of plain panels. The depths start at a unit.
  void expand(const Context& context, Interval some_panels, Interval depth, Rows<std::byte> to,
              const Prefetch& next) const;
};

class Compressor {
 public:
  // Chooses the table, and counts the misses.
  Compressor(const Context& context, const PackedWeight& weight);

  // Nothing if that would be more than 78% of the weight.
  [[nodiscard]] std::optional<Index> bytes() const;

  // Fills bytes() of zeros.
  void write(std::byte* out) const;

 private:
  [[nodiscard]] std::span<const std::uint16_t> panel(Index p) const;
  void write_panel(Index p, std::byte* units, std::uint32_t* misses) const;

  const Context& context_;
  PackedWeight weight_;
  Index panels_;
  HighBytes table_ = {};
  std::array<std::uint8_t, 256> index_of_ = {};  // kTableSize for a miss.
  std::vector<Index> first_miss_;
  Index room_ = 0;  // For misses.
};

// Nothing if the bytes are not those of a Compressor. Refuses those of another ISA, in the name of `op`.
std::optional<CompressedWeight> open_compressed(const Context& context, const char* op,
                                                std::span<const std::byte> bytes);

// out[i] = weight[rows[i]]
void unpack_rows(const Context& context, const CompressedWeight& weight, std::span<const Index> rows, std::byte* out);

}  // namespace cpu_ops
