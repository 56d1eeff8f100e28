#include "core/weights/grouped_blocks.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace cpu_ops::grouped {
namespace {

// The codes of a block, with one in each byte. They are moved four at a time, as the bytes of a 32-bit word.
using Quads = std::array<std::uint32_t, kBlock / 4>;

constexpr std::uint32_t kEachByte = 0x01010101;

std::uint32_t load_word(const std::byte* from) {
  std::uint32_t word = 0;
  std::memcpy(&word, from, sizeof word);
  return word;
}

void store_word(std::byte* to, std::uint32_t word) { std::memcpy(to, &word, sizeof word); }

// One of the two parts of the codes: `bits` bits of each, from bit `first_bit` up.
struct Plane {
  BitArray array;
  int bits;
  int first_bit;

  [[nodiscard]] std::uint32_t mask() const { return ((1U << bits) - 1) * kEachByte; }

  // Calls visit(quad, byte, shift) for the first `count` quads of a GGUF block, whose `run` must be at least 4.
  template <class Visit>
  void for_each_quad(Index count, const Visit& visit) const {
    for (Index quad = 0, at = array.at; quad < count; at += array.run) {
      for (int shift = 0; shift < 8; shift += bits) {
        for (int i = 0; i < array.run; i += 4) visit(quad++, at + i, shift);
      }
    }
  }

  // With a run of 1, a quad is four neighbouring bits. The multipliers move those to a byte each, and back.
  void read_gguf(const std::byte* block, Index count, std::uint32_t* quads) const {
    if (array.run == 1) {
      const std::uint32_t all = load_word(block + array.at);
      for (Index q = 0; q < count; ++q) quads[q] |= ((all >> 4 * q & 15) * 0x00204081 & kEachByte) << first_bit;
      return;
    }
    for_each_quad(count, [&](Index q, Index at, int shift) {
      quads[q] |= (load_word(block + at) >> shift & mask()) << first_bit;
    });
  }

  void write_gguf(const std::uint32_t* quads, Index count, std::byte* block) const {
    const auto add = [&](Index at, std::uint32_t added) { store_word(block + at, load_word(block + at) | added); };
    if (array.run == 1) {
      for (Index q = 0; q < count; ++q)
        add(array.at, ((quads[q] >> first_bit & kEachByte) * 0x01020408 >> 24) << 4 * q);
      return;
    }
    for_each_quad(count, [&](Index q, Index at, int shift) { add(at, (quads[q] >> first_bit & mask()) << shift); });
  }

  // `chunk` points at the column in the chunk's first line.
  void read_panel(const std::byte* chunk, std::uint32_t* quads) const {
    for (int line = first_bit; line < first_bit + bits; ++line) {
      const std::uint32_t word = load_word(chunk + line * kCacheLine);
      for (int shift = 0; shift < 8; shift += bits) *quads++ |= (word >> shift & mask()) << first_bit;
    }
  }

  void write_panel(const std::uint32_t* quads, std::byte* chunk) const {
    for (int line = first_bit; line < first_bit + bits; ++line) {
      std::uint32_t word = 0;
      for (int shift = 0; shift < 8; shift += bits) word |= (*quads++ >> first_bit & mask()) << shift;
      store_word(chunk + line * kCacheLine, word);
    }
  }
};

template <class Visit>
void for_each_plane(const GgufType& type, const Visit& visit) {
  const CodeTraits& codes = traits_of(type.codes);
  visit(Plane{type.low, codes.low_bits, 0});
  if (codes.high_bits > 0) visit(Plane{type.high, codes.high_bits, codes.low_bits});
}

// Q8_0 alone has signed codes. Flipping their top bits adds the bias, or takes it away.
void flip_signs(const GgufType& type, Quads& quads, Index count) {
  if (type.codes != Codes::k8Bit) return;
  for (Index q = 0; q < count; ++q) quads[q] ^= 0x80 * kEachByte;
}

// Where one GGUF block of one column is in its panel.
struct Place {
  Place(const GgufType& type, const Layout& layout, Index column, Index k) {
    const Index block = layout.blocks_at + k / kBlock * layout.block_bytes;
    const Index record = block + k % kBlock / type.block_k() * record_bytes(type.scales);
    const Index all_codes = block + codes_at(type.scales, min(kBlock, layout.k - round_down(k, kBlock)));
    halves = record + 2 * column;
    bytes = record + 2 * kPanel * traits_of(type.scales).halves + column;
    codes = all_codes + k % kBlock / kChunk * chunk_bytes(type.codes) + 4 * column;
    chunks = min(type.block_k(), layout.k - k) / kChunk;
  }

  Index halves;
  Index bytes;
  Index codes;
  Index chunks;
};

}  // namespace

Layout layout_of(const GgufType& type, Index k) {
  const auto bytes_for = [&](Index size) {
    return codes_at(type.scales, size) + size / kChunk * chunk_bytes(type.codes);
  };
  Layout layout = {
      .k = round_up(k, kChunk),
      .blocks_at = type.has_row_scales() ? kCacheLine : 0,
      .block_bytes = bytes_for(kBlock),
      .bias = traits_of(type.codes).bias,
  };
  layout.panel_bytes = layout.blocks_at + layout.k / kBlock * layout.block_bytes + bytes_for(layout.k % kBlock);
  return layout;
}

void put_column(const GgufType& type, const Layout& layout, const std::byte* row, std::byte* panel, Index column) {
  const RecordTraits& record = traits_of(type.scales);
  const Index count = type.block_k() / 4;
  Quads quads;
  for (Index k = 0; k < layout.k; k += type.block_k(), row += type.block_bytes()) {
    const Place place(type, layout, column, k);
    for (Index i = 0; i < record.halves; ++i) {
      std::memcpy(panel + place.halves + 2 * kPanel * i, row + type.halves_at + 2 * i, 2);
    }
    for (Index i = 0; i < record.bytes; ++i) panel[place.bytes + kPanel * i] = row[type.bytes_at + i];
    std::fill_n(quads.begin(), count, 0);
    for_each_plane(type, [&](const Plane& plane) { plane.read_gguf(row, count, quads.data()); });
    flip_signs(type, quads, count);
    for (Index chunk = 0; chunk < place.chunks; ++chunk) {
      std::byte* const to = panel + place.codes + chunk * chunk_bytes(type.codes);
      for_each_plane(type, [&](const Plane& plane) { plane.write_panel(&quads[chunk * kChunk / 4], to); });
    }
  }
}

void get_column(const GgufType& type, const Layout& layout, const std::byte* panel, Index column, std::byte* row) {
  const RecordTraits& record = traits_of(type.scales);
  const Index count = type.block_k() / 4;
  Quads quads;
  for (Index k = 0; k < layout.k; k += type.block_k(), row += type.block_bytes()) {
    const Place place(type, layout, column, k);
    std::fill_n(row, type.block_bytes(), std::byte{0});
    for (Index i = 0; i < record.halves; ++i) {
      std::memcpy(row + type.halves_at + 2 * i, panel + place.halves + 2 * kPanel * i, 2);
    }
    for (Index i = 0; i < record.bytes; ++i) row[type.bytes_at + i] = panel[place.bytes + kPanel * i];
    std::fill_n(quads.begin(), count, 0);
    for (Index chunk = 0; chunk < place.chunks; ++chunk) {
      const std::byte* const from = panel + place.codes + chunk * chunk_bytes(type.codes);
      for_each_plane(type, [&](const Plane& plane) { plane.read_panel(from, &quads[chunk * kChunk / 4]); });
    }
    flip_signs(type, quads, count);
    for_each_plane(type, [&](const Plane& plane) { plane.write_gguf(quads.data(), count, row); });
  }
}

bool has_finite_scales(const GgufType& type, const std::byte* block) {
  constexpr std::byte kExponent{0x7c};  // In the high byte of a float16.
  for (Index i = 0; i < traits_of(type.scales).halves; ++i) {
    if ((block[type.halves_at + 2 * i + 1] & kExponent) == kExponent) return false;
  }
  if (type.scales != Scales::kE8M0) return true;
  // The scale is 2^(exponent - 127), and 255 is NaN. The two below that take the larger codes past float32's range.
  const int exponent = std::to_integer<int>(block[type.bytes_at]);
  if (exponent < 253 || exponent == 255) return exponent != 255;
  const int first_too_large = exponent == 254 ? 4 : 6;  // The codes of 2 and of 4.
  return std::all_of(block + 1, block + type.block_bytes(), [&](std::byte pair) {
    const int codes = std::to_integer<int>(pair);
    return std::max(codes & 7, codes >> 4 & 7) < first_too_large;
  });
}

}  // namespace cpu_ops::grouped
