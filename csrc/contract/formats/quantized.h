// The quantised format, which holds every weight that is codes and scales:
//
//   weight = scale * value(code) + offset
//
// A group is a range of K, in one column, that shares a scale and an offset. Types differ in two independent ways: how
// their codes are stored (Codes), and how their scales and offsets are (Scales). Activations are floats, or are rounded
// to integers with a scale of their own.
//
// A span is a range of K over which neither operand's scale changes. Its products are summed without the scales: in
// float32, or exactly in int32. The sum then joins C with one FMA for the scales, and one for the offset times the sum
// of the activations. Spans are added in rising order of K, and their length never depends on M.
#pragma once

#include "contract/gemm.h"
#include "contract/index.h"

namespace cpu_ops::quantized {

// Codes are stored in chunks of this many values of K, and K is padded to a multiple of one.
inline constexpr Index kChunk = 32;

// The longest range of K for which a type has one record, and for which the kernels choose one scale of A.
inline constexpr Index kBlock = 256;

// A rotated weight has each this many values of K multiplied by an orthogonal matrix: see rotation.h.
inline constexpr Index kRotationK = 64;

enum class Codes : std::uint8_t {
  k2Bit,
  k3Bit,
  k4Bit,
  k5Bit,
  k6Bit,
  k8Bit,
  k12Bit,
  kNonLinear,
  kFloat4,
  kFloat4By16,
  kFloat8,
  kIq3,
  kIq2,
  kIq1,

  // Stored as k4Bit and k5Bit, and read as multiplier * code + addend: see Scales::kMultipliers.
  k4BitToInt8,
  k5BitToInt8,
};
inline constexpr int kCodeKinds = static_cast<int>(Codes::k5BitToInt8) + 1;

static constexpr bool has_multipliers(Codes codes) { return codes >= Codes::k4BitToInt8; }

// A chunk of a panel is stored as one or two bit planes: the low bits of all its codes, and then the high bits. A plane
// of b bits takes b cache lines. In a line, each column has 32 bits, whose four bytes are a quad: four consecutive
// values of K. Quads share those bytes, from the lowest bits up. This is the first line of a plane of 4 bits:
//
//   | column 0: k0/k4 k1/k5 k2/k6 k3/k7 | ... | column 15 |      each low nibble/high nibble
//
// Float8 codes alone are stored as [K][kPanel], from which CPUs convert them fastest.
struct CodeTraits {
  int low_bits;
  int high_bits = 0;
  int min_group = kChunk;

  // Kernels turn a code into the unsigned number value + bias. Without a table, the code is that number already.
  int bias = 0;
  bool has_table = false;
  std::int8_t table[16] = {};  // The value of each code.

  // Each 8 codes share one more bit, their highest. It is kept in the record: see kHighBits.
  bool shares_high_bit = false;
};

static constexpr CodeTraits traits_of(Codes codes) {
  // E2M1, doubled to make integers. The scales are halved to match.
  CodeTraits float4 = {
      .low_bits = 4, .bias = 16, .has_table = true, .table = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
  switch (codes) {
    case Codes::k2Bit: return {.low_bits = 2, .min_group = 16, .bias = 2};
    case Codes::k3Bit: return {.low_bits = 2, .high_bits = 1, .min_group = 16, .bias = 4};
    case Codes::k4Bit: return {.low_bits = 4, .bias = 8};
    case Codes::k5Bit: return {.low_bits = 4, .high_bits = 1, .bias = 16};
    case Codes::k6Bit: return {.low_bits = 4, .high_bits = 2, .min_group = 16, .bias = 32};
    case Codes::k8Bit: return {.low_bits = 8, .bias = 128};
    case Codes::k12Bit: return {.low_bits = 8, .high_bits = 4, .bias = 2048};
    case Codes::kNonLinear:
      return {.low_bits = 4,
              .bias = 128,
              .has_table = true,
              .table = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}};
    case Codes::kFloat4: break;
    case Codes::kFloat4By16: float4.min_group = 16; break;
    case Codes::kFloat8: return {.low_bits = 8};
    case Codes::kIq3:
      return {.low_bits = 4,
              .bias = 32,
              .has_table = true,
              .table = {-31, -26, -22, -18, -14, -10, -6, -2, 2, 6, 10, 14, 18, 22, 26, 31}};
    case Codes::kIq2:
      return {.low_bits = 2,
              .high_bits = 1,
              .min_group = 16,
              .bias = 64,
              .has_table = true,
              .table = {0, -43, -25, -8, 8, 25, 43, 0}};
    case Codes::kIq1:
      return {.low_bits = 2,
              .min_group = 16,
              .bias = 16,
              .has_table = true,
              .table = {-7, 1, 9, 0, -9, -1, 7, 0},
              .shares_high_bit = true};
    case Codes::k4BitToInt8: return {.low_bits = 4, .bias = 128};
    case Codes::k5BitToInt8: return {.low_bits = 4, .high_bits = 1, .bias = 128};
  }
  return float4;
}

static constexpr Index chunk_bytes(Codes codes) {
  return (traits_of(codes).low_bits + traits_of(codes).high_bits) * kCacheLine;
}

// The largest magnitude of the integers to which A is rounded, where the kernels choose its scale. Beside small codes
// it leaves room to add a weight to an activation, as Winograd's inner product does. It is the same on every ISA.
static constexpr int a_limit(Codes codes) {
  const CodeTraits traits = traits_of(codes);
  if (codes == Codes::k12Bit) return (1 << 15) - traits.bias;
  return traits.min_group == kChunk && traits.bias <= 16 ? 128 - traits.bias : 127;
}

// How an ISA's integer microkernels want the layout above changed.
struct CodeOrder {
  // The top bit of each code is flipped, which makes it a signed number.
  bool is_signed = false;

  // Each two quads of each four columns are zipped, so that 16 bytes hold 8 values of K of two columns.
  bool pairs_quads = false;
};

// kernels/formats/quantized/scales.h decodes each of these.
enum class Scales : std::uint8_t {
  kAffine,  // A float scale, and perhaps an int8 zero point, for a group of any size.
  kHalf,
  kHalfAndMin,
  kQ2K,
  kQ3K,
  kQ4K,
  kQ6K,
  kIq4Xs,
  kE8M0,
  kE4M3,

  // A float16 for the block, and for each group a nibble n, which multiplies it by 2n + 1.
  kIq3S,
  kIq3Xxs,
  kIq2Xxs,
  kIq2,
  kIq1,

  // A bfloat16 for the block, and for each chunk a multiplier of 4 bits and an addend of 8, which map its codes to
  // int8. The first reads those into a scale and an offset for each chunk. The second leaves them to the microkernel,
  // so that the whole block is one span.
  kMultipliersAsScales,
  kMultipliers,
};
inline constexpr int kScaleKinds = static_cast<int>(Scales::kMultipliers) + 1;

// A record is all that a range of K has beside its codes: first its 16-bit floats, and then its other bytes. A panel
// keeps them as GGUF does, but transposed, so that one load gives a field of many columns.
struct RecordTraits {
  int k;  // The values of K that it covers.
  int halves = 0;
  int bytes = 0;
  int group = kChunk;
  bool has_offsets = false;
  float unit = 1;  // A power of two that multiplies the scales.
};

// For kAffine this is the record of our own types. Those of `pack_quantized` follow its arguments.
static constexpr RecordTraits traits_of(Scales scales) {
  switch (scales) {
    case Scales::kAffine: break;
    case Scales::kHalf: return {.k = 32, .halves = 1};
    case Scales::kHalfAndMin: return {.k = 32, .halves = 2, .has_offsets = true};
    case Scales::kQ2K: return {.k = 256, .halves = 2, .bytes = 16, .group = 16, .has_offsets = true};
    case Scales::kQ3K: return {.k = 256, .halves = 1, .bytes = 12, .group = 16};
    case Scales::kQ4K: return {.k = 256, .halves = 2, .bytes = 12, .has_offsets = true};
    case Scales::kQ6K: return {.k = 256, .halves = 1, .bytes = 16, .group = 16};
    case Scales::kIq4Xs: return {.k = 256, .halves = 1, .bytes = 6};
    case Scales::kE8M0: return {.k = 32, .bytes = 1};
    case Scales::kE4M3: return {.k = 64, .bytes = 4, .group = 16};
    case Scales::kIq3S: return {.k = 256, .halves = 1, .bytes = 4, .has_offsets = true, .unit = 2};
    case Scales::kIq3Xxs: return {.k = 256, .halves = 1, .bytes = 4, .unit = 0.5};
    case Scales::kIq2Xxs: return {.k = 256, .halves = 1, .bytes = 4, .group = 16, .unit = 0.125};
    case Scales::kIq2: return {.k = 256, .halves = 1, .bytes = 8, .group = 16, .unit = 0.125};
    case Scales::kIq1: return {.k = 256, .halves = 1, .bytes = 12, .group = 16, .unit = 0.125};
    case Scales::kMultipliersAsScales: return {.k = 256, .halves = 1, .bytes = 12, .has_offsets = true};
    case Scales::kMultipliers: return {.k = 256, .halves = 1, .bytes = 12, .group = 256};
  }
  return {.k = 256, .halves = 1, .group = 256};
}

// A panel is a sequence of blocks, of which the last may be short. It may start with a float32 for each column: a
// factor of its E4M3 scales, or the sum of its weights, which activations with a zero point need.
//
//   panel   | float32 [kPanel] | block | block | ...
//   block   | records | padding to a cache line | chunks of codes |
struct Layout {
  Index k = 0;  // Padded to whole chunks, and if it is rotated, to a multiple of kRotationK.
  Index block_k = 0;
  Index record_k = 0;
  Index record_bytes = 0;
  Index chunk_bytes = 0;
  Index blocks_at = 0;
  Index block_bytes = 0;
  Index panel_bytes = 0;
  int bias = 0;  // That of its codes.
  bool has_offsets = false;
  Dtype scale_dtype = Dtype::kBFloat16;  // For kAffine, whose zero points follow the scales if it has offsets.
};

// Where the record and the codes for value `k` of K are in a panel.
struct Place {
  Index record;
  Index chunk;
};

static constexpr Place place_of(const Layout& layout, Index k) {
  // Many CPUs divide 32 bits much faster than 64.
  const auto over = [](Index a, Index b) -> Index {
    return static_cast<std::uint32_t>(a) / static_cast<std::uint32_t>(b);
  };
  const Index block = over(k, layout.block_k);
  const Index in_block = k - block * layout.block_k;
  const Index records = over(min(layout.block_k, layout.k - k + in_block) + layout.record_k - 1, layout.record_k);
  const Index at = layout.blocks_at + block * layout.block_bytes;
  return {.record = at + over(in_block, layout.record_k) * layout.record_bytes,
          .chunk = at + round_up(records * layout.record_bytes, kCacheLine) + in_block / kChunk * layout.chunk_bytes};
}

// Decoded factors are [span][kFactorKinds][columns], and start on a cache line. For Scales::kMultipliers, there is also
// a row for each chunk, with the bits of its multipliers and addends in place of scales and offsets.
enum FactorKind : std::uint8_t { kScale, kOffset, kColumnStart, kFactorKinds };

// Codes that share their high bits have no offsets. In their place, the first span of a chunk has its four high bits,
// at the low end of each byte.
inline constexpr FactorKind kHighBits = kOffset;

// Decodes the factors for `k_size` values of K of one block, from `k` on.
struct Decode {
  const Layout* layout;
  Index k;
  Index record_at;  // In the panel.
  Index k_size;
  Index span;
  Index columns;  // In a row of the factors.
};
using ReadFactors = void (*)(const Decode&, const std::byte* panel, float* factors);

// What packed A has for each row and span, beside its values. A row block stores them as [span][kTermKinds][row].
enum TermKind : std::uint8_t {
  kAScale,    // Multiplies the span's sum.
  kASum,      // Of the activations, with their scale. It multiplies the weight's offsets.
  kRowStart,  // The int32 from which the span's sum starts.
  kTermKinds
};

// A's buffers, and what a GEMM and the packing of its A must agree on.
struct PackedA {
  Rows<std::byte> values;
  Rows<float> terms;
  Index m = 0;
  Index span = 0;
  bool has_row_scales = false;  // Integers with one scale for the row, which is left to the epilogue.
  bool has_sums = false;        // The weight has offsets.
  Index in_place_rows = 0;      // Tuning::quantized_in_place_rows.
};

// Packs x[m, k], after any norm.
struct PackA {
  PackedA a;
  Rows<const std::byte> x;
  Norm norm;
  Index k = 0;
  bool rotates = false;
  Part part;  // Of the row blocks. Threads that shared a block would write to the same cache lines.

  // With row scales: a = clamp(round(x / scale) + zero point). Both are [m].
  const float* scales = nullptr;
  const std::int32_t* zero_points = nullptr;
};

// c[m, panels * kPanel] = a[m, k_begin:k_end] * dequantised b[k_begin:k_end, panels * kPanel], or += with `accumulate`.
struct Operands {
  PackedA a;
  Index a_k = 0;  // Where k_begin is in packed A.
  const Layout* layout = nullptr;
  ReadFactors read_factors = nullptr;
  const std::byte* b = nullptr;  // The start of the first panel.
  Rows<float> c;
  Index panels = 0;
  Index k_begin = 0;  // A multiple of kBlock and of the span.
  Index k_end = 0;    // The same, or the padded end of K.
  bool accumulate = false;
  Prefetch next;
};

// The type of packed A. Integers are int16 beside 12-bit codes, and otherwise int8.
enum class AType : std::uint8_t {
  kFloat,
  kIntegerByChunk,  // A scale for each chunk.
  kInteger,         // A scale for each block, or for the row.
};
inline constexpr int kATypes = 3;

// The kernels for one dtype, one AType and one kind of codes. They are null for a combination that no type has.
struct GemmKernels {
  Index a_bytes;   // Of an element of packed A.
  Index max_span;  // A power of two.
  CodeOrder code_order;
  Index (*nr_panels)(Index m);  // The width of the microkernel for `m` rows.
  void (*pack_a)(const PackA&);
  void (*multiply)(const Operands&);
};

// The smallest interval that holds some values, and zero. Both ends are NaN if one of the values is not finite.
struct Range {
  float low = 0;
  float high = 0;
};

// The codes of one block of a panel, by plane, quad and column, with the bits of one code at the low end of each byte.
struct BlockCodes {
  std::uint32_t planes[2][kBlock / 4][kPanel];
};

// Quantises weight[kPanel][kBlock], of which `k_size` values of K count. It fills the block's record, and `codes`.
using Quantize = void (*)(const float* weight, Index k_size, std::byte* record, BlockCodes& codes);

struct Kernels {
  GemmKernels gemm[kDtypes][kATypes][kCodeKinds];
  ReadFactors read_factors[kScaleKinds];

  // How much of K the GEMM decodes at once. It is a multiple of kBlock.
  Index decoded_k;

  // The range of a row, after any norm.
  Range (*find_range[kDtypes])(const std::byte* row, const Norm&, Index k);

  // Converts `k` values to float32, pads them with zeros to a multiple of kRotationK, and may rotate them.
  void (*load_row[kDtypes])(const std::byte* row, Index k, bool rotates, float* out);
  void (*rotate_back)(float* values, Index k);

  // Null for the types that we only read.
  Quantize quantize[kCodeKinds][kScaleKinds];
};

}  // namespace cpu_ops::quantized
