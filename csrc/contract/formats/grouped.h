// The grouped format, which holds GGUF's quantised types, MXFP4 and NVFP4 exactly:
//
//   weight = scale * value(code) + offset
//
// A group is 16 or 32 values of K, in one column, that share a scale and an offset. Types differ in two independent
// ways: how their codes are stored (Codes), and how their scales and offsets are (Scales).
//
// A group's products are summed without the scale: in float32, or exactly in integers if the activations are int8. The
// group then joins C with one FMA for its scale, and one for its offset times the sum of its activations. Groups are
// added in rising order of K.
#pragma once

#include "contract/gemm.h"
#include "contract/index.h"

namespace cpu_ops::grouped {

// Kernels advance along K in chunks. K is padded to a multiple of one, and int8 activations have a scale for each.
inline constexpr Index kChunk = 32;

// Scales are decoded a block at a time, and K is cut only between blocks.
inline constexpr Index kBlock = 256;

enum class Codes : std::uint8_t { k2Bit, k3Bit, k4Bit, k5Bit, k6Bit, k8Bit, kNonLinear, kFloat4, kFloat4By16 };
inline constexpr int kCodeKinds = 9;

// A chunk of a panel is stored as one or two bit planes: the low bits of all its codes, and then the high bits. A plane
// of b bits takes b cache lines. In a line, each column has 32 bits, whose four bytes are a quad: four consecutive
// values of K. Quads share those bytes, from the lowest bits up. This is the first line of a plane of 4 bits:
//
//   | column 0: k0/k4 k1/k5 k2/k6 k3/k7 | ... | column 15 |      each low nibble/high nibble
struct CodeTraits {
  int low_bits;
  int high_bits;
  int group;

  // Kernels turn a code into the unsigned byte value + bias. Without a table, the code is that byte already.
  int bias;
  bool has_table = false;
  std::int8_t table[16] = {};  // The value of each code.
};

static constexpr CodeTraits kCodeTraits[kCodeKinds] = {
    {2, 0, 16, 2},
    {2, 1, 16, 4},
    {4, 0, 32, 8},
    {4, 1, 32, 16},
    {4, 2, 16, 32},
    {8, 0, 32, 128},
    {4, 0, 32, 128, true, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}},
    // E2M1, doubled to make integers. The scales are halved to match.
    {4, 0, 32, 16, true, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}},
    {4, 0, 16, 16, true, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}},
};

static constexpr const CodeTraits& traits_of(Codes codes) { return kCodeTraits[static_cast<int>(codes)]; }

static constexpr Index chunk_bytes(Codes codes) {
  return (traits_of(codes).low_bits + traits_of(codes).high_bits) * kCacheLine;
}

// kernels/formats/grouped/scales.h decodes each of these.
enum class Scales : std::uint8_t { kHalf, kHalfAndMin, kQ2K, kQ3K, kQ4K, kQ6K, kIq4Xs, kE8M0, kE4M3 };
inline constexpr int kScaleKinds = 9;

// A record is all that a GGUF block has beside its codes: first its float16 fields, and then its other bytes. A panel
// keeps them as GGUF does, but transposed, so that one load gives a field of many columns.
struct RecordTraits {
  int k;  // The values of K that it covers.
  int halves;
  int bytes;
  bool has_offsets = false;
};

static constexpr RecordTraits kRecordTraits[kScaleKinds] = {
    {32, 1, 0},   {32, 2, 0, true}, {256, 2, 16, true}, {256, 1, 12}, {256, 2, 12, true},
    {256, 1, 16}, {256, 1, 6},      {32, 0, 1},         {64, 0, 4},
};

static constexpr const RecordTraits& traits_of(Scales scales) { return kRecordTraits[static_cast<int>(scales)]; }

static constexpr Index record_bytes(Scales scales) {
  return (2 * traits_of(scales).halves + traits_of(scales).bytes) * kPanel;
}

// Where the codes start in a block of `k` values of K.
static constexpr Index codes_at(Scales scales, Index k) {
  return round_up(ceil_div(k, traits_of(scales).k) * record_bytes(scales), kCacheLine);
}

// A panel is a sequence of blocks, of which the last may be short. With E4M3 scales, it starts with one more factor for
// each of its columns.
//
//   panel   | float32 row scales[kPanel] | block | block | ...
//   block   | records | padding to a cache line | chunks of codes |
struct Layout {
  Index k = 0;  // Padded to a multiple of kChunk.
  Index blocks_at = 0;
  Index block_bytes = 0;
  Index panel_bytes = 0;
  int bias = 0;  // That of its codes.
};

// The scales and offsets of one block of one panel, by group and column.
struct alignas(kCacheLine) Factors {
  float scales[kBlock / 16][kPanel];
  float offsets[kBlock / 16][kPanel];
};

// Decodes the factors of the block that starts at `k`, and returns the address of its codes. The GEMM knows a weight
// only through this function, so another format can use the GEMM by passing its own, with a layout of its own type.
using ReadBlock = const std::byte* (*)(const void* layout, const std::byte* panel, Index k, Factors& factors);

struct Panels {
  ReadBlock read_block = nullptr;
  const void* layout = nullptr;
  const std::byte* data = nullptr;
  Index panel_bytes = 0;
  bool has_offsets = false;
};

// Packs x[m, k] times `scaling`, whose pointers are both null or neither. kernels/formats/grouped/pack_a.h has the
// layout. Each row has room for `a_chunks` chunks.
struct PackA {
  Rows<const std::byte> x;
  Scaling scaling;
  std::byte* a = nullptr;
  Index a_chunks = 0;
  Index m = 0;
  Index k = 0;
  Codes codes = {};  // Of the weight that will read it.
};

// c[m, panels * kPanel] = a[m, k_begin:k_end] * dequantised b[k_begin:k_end, panels * kPanel], or += with `accumulate`.
struct Operands {
  const std::byte* a = nullptr;  // These two are as in PackA.
  Index a_chunks = 0;
  Index a_k = 0;  // Where k_begin is in packed A.
  Panels b;
  Rows<float> c;
  Index m = 0;
  Index panels = 0;
  Index k_begin = 0;  // A multiple of kBlock.
  Index k_end = 0;    // A multiple of kBlock, or the padded end of K.
  bool accumulate = false;
  bool in_place = false;  // Every block of rows unpacks the codes in registers, if the ISA has such microkernels.
  Prefetch next;
};

struct GemmKernels {
  Index a_bytes;                // What packed A needs for each element, rounded up.
  Index (*nr_panels)(Index m);  // The width of the microkernel for `m` rows.
  void (*pack_a)(const PackA&);
  void (*multiply)(const Operands&);
};

// Writes the block of a panel that starts at `k` to out[kBlock][kPanel]. The values are those that GGUF defines.
using Dequantize = void (*)(const Layout&, ReadBlock, bool has_offsets, const std::byte* panel, Index k, Codes,
                            std::byte* out);

// Quantises weight[kPanel][kBlock], which is contiguous, into a block of `k` values of K whose bytes are zeros. It
// returns false if a weight is not finite, or too large for float16.
using Quantize = bool (*)(const std::byte* weight, Index k, std::byte* block);

struct Kernels {
  GemmKernels float_inputs[kDtypes][kCodeKinds];
  GemmKernels int8_inputs[kDtypes][kCodeKinds];
  ReadBlock read_block[kScaleKinds];
  Dequantize dequantize[kDtypes];
  Quantize quantize[kDtypes][kCodeKinds];  // For Q4_K, Q5_K, Q6_K and Q8_0. The others are null.
};

}  // namespace cpu_ops::grouped
