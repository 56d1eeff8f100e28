#include "core/weights/quantized_grids.h"

#include <algorithm>
#include <bit>

#include "core/weights/quantized_panels.h"

namespace cpu_ops::quantized {
namespace {

// What a block holds of 8 weights.
struct Octet {
  std::uint32_t points[2];  // One for each 4 weights, if points are that short.
  std::uint32_t signs;      // A bit for each weight. IQ1 has one for all, which is that of an eighth added to each.
  std::uint32_t multiple;   // The n of the scale (2n + 1) * d.
};

// The fields of a block, at GGUF's offsets.
class GridBlock {
 public:
  GridBlock(Grid grid, const std::byte* data) : grid_(grid), data_(data) {}

  // The bits of d. IQ1_M keeps a nibble of them at the top of each 16 bits of its multiples.
  [[nodiscard]] std::uint16_t scale() const {
    if (grid_ != Grid::kIq1M) return bits(0, 0, 16);
    return bits(48, 12, 4) | bits(50, 12, 4) << 4 | bits(52, 12, 4) << 8 | bits(54, 12, 4) << 12;
  }

  [[nodiscard]] Octet octet(int i) const {
    const int chunk = i / 4;
    const int j = i % 4;
    switch (grid_) {
      case Grid::kIq3S:
        return {{byte(2 + 2 * i) | bits(66, 2 * i, 1) << 8, byte(3 + 2 * i) | bits(66, 2 * i + 1, 1) << 8},
                byte(74 + i),
                nibble(106, chunk)};
      case Grid::kIq3Xxs:
        return {{byte(2 + 2 * i), byte(3 + 2 * i)}, even_signs(66 + 4 * chunk, 7 * j), nibble(66 + 4 * chunk, 7)};
      case Grid::kIq2S: return {{byte(2 + i) | bits(66, 2 * i, 2) << 8}, byte(34 + i), nibble(74, i / 2)};
      case Grid::kIq2Xs: return {{bits(2 + 2 * i, 0, 9)}, even_signs(2 + 2 * i, 9), nibble(66, i / 2)};
      case Grid::kIq2Xxs:
        return {{byte(2 + 8 * chunk + j)}, even_signs(6 + 8 * chunk, 7 * j), nibble(6 + 8 * chunk, 7)};
      case Grid::kIq1S: {
        const int at = 34 + 2 * chunk;
        return {{byte(2 + i) | bits(at, 3 * j, 3) << 8}, bits(at, 15, 1), bits(at, 12, 3)};
      }
      case Grid::kIq1M: break;
    }
    return {{byte(i) | bits(32, 4 * i, 3) << 8}, bits(32, 4 * i + 3, 1), bits(48 + i / 8 * 2, i / 2 % 4 * 3, 3)};
  }

 private:
  [[nodiscard]] std::uint32_t byte(int at) const { return std::to_integer<std::uint32_t>(data_[at]); }

  // `count` bits that lie in at most two bytes, from bit `first` of those that start at byte `at`.
  [[nodiscard]] std::uint32_t bits(int at, int first, int count) const {
    const std::uint32_t both = byte(at + first / 8) | byte(at + (first + count - 1) / 8) << 8;
    return both >> first % 8 & ((1U << count) - 1);
  }

  [[nodiscard]] std::uint32_t nibble(int at, int i) const { return bits(at, 4 * i, 4); }

  // Seven signs are stored. The eighth makes the number of negative weights even.
  [[nodiscard]] std::uint32_t even_signs(int at, int first) const {
    const std::uint32_t seven = bits(at, first, 7);
    return seven | std::popcount(seven) % 2 << 7;
  }

  Grid grid_;
  const std::byte* data_;
};

void flatten_block(const GridType& type, const Type& flat, const std::byte* levels, const GridBlock& block,
                   std::byte* out) {
  const CodeTraits traits = traits_of(flat.codes);
  const std::uint32_t all_bits = (1U << (traits.low_bits + traits.high_bits)) - 1;
  const int multiples = traits.shares_high_bit ? 16 : 2 * traits_of(flat.scales).bytes;
  const auto add_bits = [&](int first, std::uint32_t bits) {
    out[flat.bytes_at + first / 8] |= static_cast<std::byte>(bits << first % 8);
  };
  std::fill_n(out, flat.block_bytes(), std::byte{0});
  const std::uint16_t scale = block.scale();
  std::memcpy(out + flat.halves_at, &scale, sizeof scale);

  BlockChunks codes;
  for (int i = 0; i < kBlock / 8; ++i) {
    const Octet octet = block.octet(i);
    add_bits(i * multiples / 32 * 4, octet.multiple);
    if (traits.shares_high_bit) add_bits(4 * multiples + i, octet.signs);
    for (const Index half : {0, 1}) {
      const Index at = type.point_size == 4 ? 4 * Index{octet.points[half]} : 8 * Index{octet.points[0]} + 4 * half;
      std::uint32_t quad = load_word(levels + at);
      // The upper half of the codes are the positive levels, and inverting a code negates it.
      if (!traits.shares_high_bit) {
        quad = (quad + (all_bits + 1) / 2 * kEachByte) ^ bits_to_bytes(octet.signs >> 4 * half) * all_bits;
      }
      codes[i / 4][0][i % 4 * 2 + half] = quad & ((1U << traits.low_bits) - 1) * kEachByte;
      codes[i / 4][1][i % 4 * 2 + half] = quad >> traits.low_bits & kEachByte;
    }
  }
  write_codes(flat, codes, out);
}

}  // namespace

const GridType* find_grid_type(std::string_view name) {
  const auto* const found = std::ranges::find(kGridTypes, name, &GridType::name);
  return found != std::end(kGridTypes) ? found : nullptr;
}

void flatten_blocks(const Context& context, const GridType& type, const std::byte* levels,
                    std::span<const std::byte> blocks, std::byte* flat) {
  const Type& flat_type = kTypes[find_type("pack_gguf", type.flat_name)];
  const Index count = std::ssize(blocks) / type.block_bytes;
  const Index flat_bytes = flat_type.block_bytes();
  const Index workers = workers_for(context, count * kBlock, kPackedElementsPerWorker);
  constexpr Index kBlocksPerTask = 256;
  run_ranged(context, ceil_div(count, kBlocksPerTask), workers, [&](Index task, Index) {
    for (Index i = task * kBlocksPerTask; i < min(count, (task + 1) * kBlocksPerTask); ++i) {
      flatten_block(type, flat_type, levels, {type.grid, &blocks[i * type.block_bytes]}, flat + i * flat_bytes);
    }
  });
}

}  // namespace cpu_ops::quantized
