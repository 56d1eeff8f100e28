// GGUF's quantised types: which kind of codes and of scales each has, and where they are in its blocks.
#pragma once

#include <string_view>

#include "contract/formats/grouped.h"

namespace cpu_ops::grouped {

// An array of bit fields in a GGUF block, from byte `at` on. The first `run` fields are the lowest bits of `run` bytes,
// the next `run` fields the bits above those, and so on. Once those bytes are full, the next `run` bytes follow.
struct BitArray {
  int at = 0;
  int run = 0;
};

// A GGUF block covers as much of K as one record of its Scales.
struct GgufType {
  std::string_view name;
  Codes codes;
  Scales scales;
  BitArray low;   // The low bits of the codes.
  BitArray high;  // Their high bits, if they have any.
  int halves_at;  // The float16 fields of the record.
  int bytes_at;   // Its other fields.

  [[nodiscard]] constexpr Index block_k() const { return traits_of(scales).k; }
  [[nodiscard]] constexpr Index block_bytes() const {
    return (record_bytes(scales) + block_k() / kChunk * chunk_bytes(codes)) / kPanel;
  }
  [[nodiscard]] constexpr bool has_row_scales() const { return scales == Scales::kE4M3; }
};

inline constexpr GgufType kGgufTypes[] = {
    {"Q4_0", Codes::k4Bit, Scales::kHalf, {2, 16}, {}, 0, 0},
    {"Q4_1", Codes::k4Bit, Scales::kHalfAndMin, {4, 16}, {}, 0, 0},
    {"Q5_0", Codes::k5Bit, Scales::kHalf, {6, 16}, {2, 1}, 0, 0},
    {"Q5_1", Codes::k5Bit, Scales::kHalfAndMin, {8, 16}, {4, 1}, 0, 0},
    {"Q8_0", Codes::k8Bit, Scales::kHalf, {2, 32}, {}, 0, 0},
    {"Q2_K", Codes::k2Bit, Scales::kQ2K, {16, 32}, {}, 80, 0},
    {"Q3_K", Codes::k3Bit, Scales::kQ3K, {32, 32}, {0, 32}, 108, 96},
    {"Q4_K", Codes::k4Bit, Scales::kQ4K, {16, 32}, {}, 0, 4},
    {"Q5_K", Codes::k5Bit, Scales::kQ4K, {48, 32}, {16, 32}, 0, 4},
    {"Q6_K", Codes::k6Bit, Scales::kQ6K, {0, 64}, {128, 32}, 208, 192},
    {"IQ4_NL", Codes::kNonLinear, Scales::kHalf, {2, 16}, {}, 0, 0},
    {"IQ4_XS", Codes::kNonLinear, Scales::kIq4Xs, {8, 16}, {}, 0, 2},
    {"MXFP4", Codes::kFloat4, Scales::kE8M0, {1, 16}, {}, 0, 0},
    {"NVFP4", Codes::kFloat4By16, Scales::kE4M3, {4, 8}, {}, 0, 0},
};

}  // namespace cpu_ops::grouped
