// Moves rows of blocks, such as GGUF's, into and out of panels. Both hold the same bits, in another order.
#include <algorithm>
#include <cmath>
#include <string>

#include "core/weights/quantized_grids.h"
#include "core/weights/quantized_panels.h"

namespace cpu_ops::quantized {
namespace {

constexpr const char* kOp = "pack_gguf";

// Calls visit(quad, byte, shift, mask) for each quad of each plane of a block, where `quad` is a reference into
// `codes`. A byte and the three after it hold the quad's bits from `shift` up, unless the array's run is 1: then the
// quad is the four neighbouring bits from `shift` up, and `mask` is 0.
template <class Visit>
void for_each_quad(const Type& type, BlockChunks& codes, const Visit& visit) {
  const CodeTraits traits = traits_of(type.codes);
  for (const int plane : {0, 1}) {
    const int bits = plane == 0 ? traits.low_bits : traits.high_bits;
    const BitArray array = plane == 0 ? type.low : type.high;
    const auto quad = [&](Index i) -> std::uint32_t& { return codes[i / 8][plane][i % 8]; };
    const Index count = bits > 0 ? type.block_k() / 4 : 0;
    for (Index i = 0, at = array.at; i < count; at += array.run) {
      for (int shift = 0; array.run == 1 && shift < 32; shift += 4) visit(quad(i++), at, shift, 0U);
      for (int shift = 0; array.run > 1 && shift < 8; shift += bits) {
        for (int j = 0; j < array.run; j += 4) visit(quad(i++), at + j, shift, ((1U << bits) - 1) * kEachByte);
      }
    }
  }
}

// Blocks of 8 bits have signed codes. Flipping their top bits adds the bias, or takes it away.
std::uint32_t sign_bits(const Type& type) { return type.codes == Codes::k8Bit ? 0x80 * kEachByte : 0; }

void read_codes(const Type& type, const std::byte* block, BlockChunks& codes) {
  for_each_quad(type, codes,
                [&, signs = sign_bits(type)](std::uint32_t& quad, Index at, int shift, std::uint32_t mask) {
                  const std::uint32_t word = load_word(block + at) >> shift;
                  quad = mask == 0 ? bits_to_bytes(word) : (word & mask) ^ signs;
                });
}

// Calls visit(in the block, in the record, size) for each field of a column's record.
template <class Visit>
void for_each_field(const Type& type, Index column, const Visit& visit) {
  const RecordTraits record = traits_of(type.scales);
  for (Index i = 0; i < record.halves; ++i) visit(type.halves_at + 2 * i, 2 * (i * kPanel + column), Index{2});
  for (Index i = 0; i < record.bytes; ++i)
    visit(type.bytes_at + i, (2 * record.halves + i) * kPanel + column, Index{1});
}

// Calls visit(column, block, place, chunks) for each block of the weight. `block` is its offset among the blocks, and
// `place` that in the packed bytes. Of the last block, only `chunks` may be in the panel.
template <class Visit>
void for_each_block(const Scheme& scheme, const Panels& panels, const Visit& visit) {
  const Index block_k = scheme.type().block_k();
  const Index block_bytes = scheme.type().block_bytes();
  const Index row_bytes = scheme.row_bytes();
  panels.for_each([&](Interval rows) {
    const Index panel = panels.at(rows.begin);
    for (Index k = 0, block = 0; k < panels.layout.k; k += block_k, block += block_bytes) {
      const Place place = place_of(panels.layout, k);
      const Index chunks = min(block_k, panels.layout.k - k) / kChunk;
      for (Index n = rows.begin; n < rows.end; ++n) {
        visit(n % kPanel, n * row_bytes + block, Place{panel + place.record, panel + place.chunk}, chunks);
      }
    }
  });
}

// Whether a block has no scale that is infinite or NaN, or that takes one of its weights out of range.
bool has_good_scales(const Type& type, const std::byte* block) {
  const auto byte = [&](Index i) { return std::to_integer<int>(block[i]); };
  const bool is_bfloat16 = type.scales == Scales::kAffine || type.scales == Scales::kMultipliersAsScales;
  const int exponent_bits = is_bfloat16 ? 0x7f80 : 0x7c00;
  for (Index i = 0, at = type.halves_at; i < traits_of(type.scales).halves; ++i, at += 2) {
    if (((byte(at) | byte(at + 1) << 8) & exponent_bits) == exponent_bits) return false;
  }
  for (int g = 0; type.scales == Scales::kMultipliersAsScales && g < 8; ++g) {
    const int multiplier = (byte(type.bytes_at + g / 2) >> g % 2 * 4 & 15) + 1;
    if ((2 * traits_of(type.codes).bias - 1) * multiplier + byte(type.bytes_at + 4 + g) > 255) return false;
  }
  if (type.scales != Scales::kE8M0) return true;
  // The scale is 2^(exponent - 127), and 255 is NaN. The two below that take the larger codes past float32's range.
  const int exponent = byte(type.bytes_at);
  if (exponent < 253 || exponent == 255) return exponent != 255;
  const int first_too_large = exponent == 254 ? 4 : 6;  // The codes of 2 and of 4.
  return std::all_of(block + 1, block + type.block_bytes(), [&](std::byte pair) {
    const int codes = std::to_integer<int>(pair);
    return std::max(codes & 7, codes >> 4 & 7) < first_too_large;
  });
}

void check_scales(const Scheme& scheme, const std::byte* blocks, const float* row_scales) {
  const Type& type = scheme.type();
  const Index per_row = ceil_div(scheme.k, type.block_k());
  for (Index i = 0, bytes = type.block_bytes(); i < scheme.n * per_row; ++i) {
    if (has_good_scales(type, blocks + i * bytes)) continue;
    refuse(kOp, "block ", i % per_row, " of row ", i / per_row, " has a scale that is not finite, or is too large");
  }
  for (Index n = 0; row_scales && n < scheme.n; ++n) {
    if (!std::isfinite(row_scales[n])) refuse(kOp, "row_scales[", n, "] is not finite");
  }
}

}  // namespace

// The multiplier undoes bits_to_bytes().
void write_codes(const Type& type, BlockChunks& codes, std::byte* block) {
  for_each_quad(type, codes,
                [&, signs = sign_bits(type)](std::uint32_t& quad, Index at, int shift, std::uint32_t mask) {
                  add_to_word(block + at, (mask == 0 ? quad * 0x01020408 >> 24 : quad ^ signs) << shift);
                });
}

Index find_type(const char* op, std::string_view name) {
  const auto types = std::span(kTypes).subspan(kFirstTypeWithBlocks);
  const auto found = std::ranges::find(types, name, &Type::name);
  if (found != types.end()) return &*found - kTypes;
  std::string names;
  for (const Type& type : types) names.append(names.empty() ? "" : ", ").append(type.name);
  for (const GridType& type : kGridTypes) names.append(", ").append(type.name);
  refuse(op, "type_name is '", name, "', but must be one of ", names);
}

void pack_blocks(const Context& context, const Scheme& scheme, const std::byte* blocks, const float* row_scales,
                 std::byte* out) {
  check_scales(scheme, blocks, row_scales);
  const Type& type = scheme.type();
  const Panels panels(context, scheme);
  panels.write_header(out);
  for_each_block(scheme, panels, [&](Index column, Index block, Place place, Index chunks) {
    for_each_field(type, column, [&](Index in_block, Index in_record, Index size) {
      std::memcpy(out + place.record + in_record, blocks + block + in_block, size);
    });
    BlockChunks codes;
    read_codes(type, blocks + block, codes);
    for (Index i = 0; i < chunks; ++i) panels.put(out + place.chunk + i * panels.layout.chunk_bytes, column, codes[i]);
  });
  for (Index n = 0; type.has_row_scales() && n < scheme.n; ++n) {
    const float scale = row_scales ? row_scales[n] : 1;
    std::memcpy(out + panels.at(n) + n % kPanel * sizeof scale, &scale, sizeof scale);
  }
}

// Where the last block reaches past the padded K, its codes are zeros.
void unpack_blocks(const Context& context, const Scheme& scheme, const std::byte* packed, std::byte* blocks,
                   float* row_scales) {
  const Type& type = scheme.type();
  const Panels panels(context, scheme);
  for_each_block(scheme, panels, [&](Index column, Index block, Place place, Index chunks) {
    std::fill_n(blocks + block, type.block_bytes(), std::byte{0});
    for_each_field(type, column, [&](Index in_block, Index in_record, Index size) {
      std::memcpy(blocks + block + in_block, packed + place.record + in_record, size);
    });
    BlockChunks codes = {};
    for (Index i = 0; i < chunks; ++i)
      codes[i] = panels.get(packed + place.chunk + i * panels.layout.chunk_bytes, column);
    write_codes(type, codes, blocks + block);
  });
  for (Index n = 0; type.has_row_scales() && n < scheme.n; ++n) {
    std::memcpy(row_scales + n, packed + panels.at(n) + n % kPanel * sizeof(float), sizeof(float));
  }
}

}  // namespace cpu_ops::quantized
