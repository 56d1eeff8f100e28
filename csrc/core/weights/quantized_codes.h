// Moves the codes of a quantised weight into and out of a panel, in any CodeOrder.
#pragma once

#include <array>
#include <cstring>

#include "contract/formats/quantized.h"
#include "contract/index.h"

namespace cpu_ops::quantized {

// The bytes that the codes of a panel take for each value of K.
inline Index bytes_per_k(Code code) { return code == Code::kInt4 ? kPanel / 2 : kPanel; }

// One chunk of one column, with each code in a byte and no offset.
using ChunkCodes = std::array<std::int8_t, kChunk>;

// Where each code of a panel is stored. The pattern repeats with every chunk, so this is a table of the first one.
class CodePlaces {
 public:
  explicit CodePlaces(const Layout& layout)
      : bits_(layout.code == Code::kInt4 ? 4 : 8),
        offset_(layout.code_offset),
        has_quads_(layout.code_order.depth % 4 == 0),
        bytes_per_k_(bytes_per_k(layout.code)) {
    const auto [unit_k, strip_columns, depth] = layout.code_order;
    const Index strip_bytes = unit_k * strip_columns * bits_ / 8;
    for (Index k = 0; k < kChunk; ++k) {
      const Index in_strip = k % unit_k / depth * strip_columns * depth + k % depth;
      by_k_[k] = round_down(k, unit_k) * bytes_per_k_ + in_strip % strip_bytes;
      shifts_[k] = in_strip < strip_bytes ? 0 : 4;
    }
    for (Index n = 0; n < kPanel; ++n) {
      by_column_[n] = layout.codes_at + n / strip_columns * strip_bytes + n % strip_columns * depth;
    }
  }

  // Adds the chunk that starts at `k` to a panel whose bytes started as zeros.
  void put(std::byte* panel, Index column, Index k, ChunkCodes codes) const {
    for (std::int8_t& code : codes) code = static_cast<std::int8_t>((code + offset_) & ((1 << bits_) - 1));
    std::byte* const chunk = panel + by_column_[column] + k * bytes_per_k_;
    has_quads_ ? put_in_units<std::uint32_t>(chunk, codes) : put_in_units<std::uint8_t>(chunk, codes);
  }

  [[nodiscard]] ChunkCodes get(const std::byte* panel, Index column, Index k) const {
    const std::byte* const chunk = panel + by_column_[column] + k * bytes_per_k_;
    const int unused_bits = 8 - bits_;
    ChunkCodes codes;
    for (Index i = 0; i < kChunk; ++i) {
      const int code = (static_cast<int>(chunk[by_k_[i]]) >> shifts_[i]) - offset_;
      // The two shifts drop the other nibble, and extend the sign.
      codes[i] = static_cast<std::int8_t>(static_cast<std::int8_t>(code << unused_bits) >> unused_bits);
    }
    return codes;
  }

 private:
  // A Unit is as many codes as lie together in the panel.
  template <class Unit>
  void put_in_units(std::byte* chunk, const ChunkCodes& codes) const {
    for (Index i = 0; i < kChunk; i += sizeof(Unit)) {
      Unit added = 0;
      Unit stored = 0;
      std::memcpy(&added, &codes[i], sizeof added);
      std::memcpy(&stored, chunk + by_k_[i], sizeof stored);
      stored |= added << shifts_[i];
      std::memcpy(chunk + by_k_[i], &stored, sizeof stored);
    }
  }

  int bits_;
  int offset_;
  bool has_quads_;
  Index bytes_per_k_;
  Index by_column_[kPanel] = {};
  Index by_k_[kChunk] = {};
  int shifts_[kChunk] = {};  // 4 for a high nibble.
};

}  // namespace cpu_ops::quantized
