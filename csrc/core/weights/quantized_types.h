// The quantised types: which kind of codes and of scales each has, and where they are in its blocks.
#pragma once

#include <string_view>

#include "contract/formats/quantized.h"

namespace cpu_ops::quantized {

// An array of bit fields in a block, from byte `at` on. The first `run` fields are the lowest bits of `run` bytes, the
// next `run` fields the bits above those, and so on. Once those bytes are full, the next `run` bytes follow.
struct BitArray {
  int at = 0;
  int run = 0;
};

// Outside a panel, a weight is either plain arrays of codes and scales, or rows of blocks, as in a GGUF file. A block
// covers as much of K as one record of its Scales.
struct Type {
  std::string_view name;
  Codes codes;
  Scales scales;
  BitArray low;       // The low bits of the codes.
  BitArray high;      // Their high bits, if they have any.
  int halves_at = 0;  // The 16-bit floats of the record.
  int bytes_at = 0;   // Its other fields.
  bool is_rotated = false;

  [[nodiscard]] constexpr bool has_blocks() const { return low.run > 0; }
  [[nodiscard]] constexpr Index block_k() const { return traits_of(scales).k; }
  [[nodiscard]] constexpr Index record_bytes() const { return 2 * traits_of(scales).halves + traits_of(scales).bytes; }
  [[nodiscard]] constexpr Index block_bytes() const {
    return record_bytes() + block_k() / kChunk * chunk_bytes(codes) / kPanel;
  }
  [[nodiscard]] constexpr bool has_row_scales() const { return scales == Scales::kE4M3; }
};

inline constexpr Type kTypes[] = {
    // Those of `pack_quantized`.
    {.name = "int8", .codes = Codes::k8Bit, .scales = Scales::kAffine},
    {.name = "int4", .codes = Codes::k4Bit, .scales = Scales::kAffine},
    {.name = "float8", .codes = Codes::kFloat8, .scales = Scales::kAffine},

    // GGUF's. Each has its name, codes and scales, and then `low`, `high`, `halves_at` and `bytes_at`.
    {"Q4_0", Codes::k4Bit, Scales::kHalf, {2, 16}},
    {"Q4_1", Codes::k4Bit, Scales::kHalfAndMin, {4, 16}},
    {"Q5_0", Codes::k5Bit, Scales::kHalf, {6, 16}, {2, 1}},
    {"Q5_1", Codes::k5Bit, Scales::kHalfAndMin, {8, 16}, {4, 1}},
    {"Q8_0", Codes::k8Bit, Scales::kHalf, {2, 32}},
    {"Q2_K", Codes::k2Bit, Scales::kQ2K, {16, 32}, {}, 80, 0},
    {"Q3_K", Codes::k3Bit, Scales::kQ3K, {32, 32}, {0, 32}, 108, 96},
    {"Q4_K", Codes::k4Bit, Scales::kQ4K, {16, 32}, {}, 0, 4},
    {"Q5_K", Codes::k5Bit, Scales::kQ4K, {48, 32}, {16, 32}, 0, 4},
    {"Q6_K", Codes::k6Bit, Scales::kQ6K, {0, 64}, {128, 32}, 208, 192},
    {"IQ4_NL", Codes::kNonLinear, Scales::kHalf, {2, 16}},
    {"IQ4_XS", Codes::kNonLinear, Scales::kIq4Xs, {8, 16}, {}, 0, 2},
    {"MXFP4", Codes::kFloat4, Scales::kE8M0, {1, 16}},
    {"NVFP4", Codes::kFloat4By16, Scales::kE4M3, {4, 8}},

    // Our own, which users store. ROT6 is Q6_K of the rotated weight: with so many codes, a byte has too little room
    // for multipliers.
    {"ROT4", Codes::k4Bit, Scales::kMultipliersAsScales, {14, 32}, {}, 0, 2, /*is_rotated=*/true},
    {"ROT5", Codes::k5Bit, Scales::kMultipliersAsScales, {14, 32}, {142, 32}, 0, 2, /*is_rotated=*/true},
    {"ROT6", Codes::k6Bit, Scales::kQ6K, {0, 64}, {128, 32}, 208, 192, /*is_rotated=*/true},
    {"ROT8", Codes::k8Bit, Scales::kAffine, {2, 256}, {}, 0, 0, /*is_rotated=*/true},
    {"INT12", Codes::k12Bit, Scales::kAffine, {2, 256}, {258, 32}},

    // What the types of quantized_grids.h become. Users store these too.
    {"FLAT3_S", Codes::k4Bit, Scales::kIq3S, {6, 32}, {}, 0, 2},
    {"FLAT3_XXS", Codes::kIq3, Scales::kIq3Xxs, {6, 32}, {}, 0, 2},
    {"FLAT2_XXS", Codes::kIq2, Scales::kIq2Xxs, {6, 32}, {70, 32}, 0, 2},
    {"FLAT2", Codes::kIq2, Scales::kIq2, {10, 32}, {74, 32}, 0, 2},
    {"FLAT1", Codes::kIq1, Scales::kIq1, {14, 32}, {}, 0, 2},
};

// Indices in kTypes. All from kFirstTypeWithBlocks on have blocks.
inline constexpr Index kInt8 = 0;
inline constexpr Index kInt4 = 1;
inline constexpr Index kFloat8 = 2;
inline constexpr Index kFirstTypeWithBlocks = 3;

}  // namespace cpu_ops::quantized
