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
  Rows<const std::byte> bands;
  const std::uint32_t* first_miss = nullptr;  // Of each band, and then the end of the last one's.
  std::span<const Miss> misses;

  // In both, depths start at a unit.
  [[nodiscard]] Prefetch memory_of(Index panel, Interval depth) const;
  [[nodiscard]] CompressedSlice slice(Index panel, Index depth) const;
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
  [[nodiscard]] std::span<const std::uint16_t> panels(Index first, Index count) const;
  Miss* write_panel(Index p, std::byte* band, Miss* misses) const;

  const Context& context_;
  PackedWeight weight_;
  Index panels_;
  Index bands_;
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
