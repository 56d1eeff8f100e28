// The quantised GEMM.
//
//   for each NR columns of B
//     for each block of K                      decode its scales and offsets
//       for each slab of the block             unpack its codes into a buffer in L1
//         for each block of up to MR rows
//           for each span                      span_microkernel()
//
// So a type costs only its decoding and unpacking, which all rows share. A few rows have too little to share, and read
// the codes in place. So do any number if the codes need no unpacking. Integer sums are exact, and float ones add the
// same products in the same order, so all paths give the same bits.
#pragma once

#include "kernels/formats/quantized/microkernel.h"
#include "kernels/formats/quantized/pack_a.h"

namespace cpu_ops::quantized {
namespace {

// Runs the microkernels of a pass on every row block. `a_k` and `a_span` say where the pass starts in packed A.
template <class Tiles, Round kRound, int kLeastRows, int kMostRows, class B>
CPU_OPS_INLINE void run_row_blocks(const PackedA& a, const RowBlocksFor<Tiles>& blocks, Index a_k, Index a_span,
                                   const B& b, const Pass& pass, float* c, Prefetcher& ahead) {
  constexpr int kStepK = Tiles::Dot::kStepK;
  for (Index block = 0, row = 0; block < blocks.count(); ++block) {
    const Index mr = blocks.first_row(block + 1) - row;
    const std::uint32_t* const words = as<std::uint32_t>(a.values.data) + (row * a.values.stride + a_k * mr) / kStepK;
    const float* const terms = a.terms.data + row * a.terms.stride + a_span * kTermKinds * mr;
    [&]<int... kAt>(std::integer_sequence<int, kAt...> /*heights*/) CPU_OPS_INLINE_LAMBDA {
      static constexpr decltype(&span_microkernel<Tiles, kMostRows, kRound, B>) kByRows[] = {
          span_microkernel<Tiles, kLeastRows + kAt, kRound, B>...};
      kByRows[mr - kLeastRows](words, terms, b, pass, c + row * pass.c_stride, ahead);
    }(std::make_integer_sequence<int, kMostRows - kLeastRows + 1>());
    row += mr;
  }
}

template <class Dot, AType kType, Codes kCodes>
class QuantizedGemm {
  using V = typename Dot::V;
  using InPlace = decltype(choose_tiles<Dot, Case{kCodes, kType, true}>());
  using Unpacked = decltype(choose_tiles<Dot, Case{kCodes, kType, false}>());
  static constexpr CodeTraits kTraits = traits_of(kCodes);

  static constexpr bool kIsSigned = [] {
    if constexpr (Dot::kStepK == 4) return Dot::stores_signed(kCodes);
    return false;
  }();
  static constexpr bool kIsAlwaysInPlace = kIsSigned || (Dot::kStepK == 4 && kCodes == Codes::k8Bit);

  // Unpacking to floats takes so much code that only the types of checkpoints do it in registers for several rows.
  static constexpr bool kIsCommon = kCodes == Codes::k4Bit || kCodes == Codes::k8Bit || kCodes == Codes::kFloat8;
  // Two planes, a table and widening to int16 take so many registers that AVX2 has none left for a fourth row.
  static constexpr int kUnpackingRows = kCodes == Codes::kIq2 && Dot::kStepK == 2 ? 3 : 4;
  static constexpr int kInPlaceRows = kIsAlwaysInPlace || InPlace::kInPlaceReach > 0
                                          ? InPlace::kMaxRows
                                          : min(InPlace::kMaxRows, Dot::kIsInteger || kIsCommon ? kUnpackingRows : 1);

  // A slab takes at most 16 KiB, which leaves half of a small L1 for A, C and the factors.
  static constexpr Index kSlabK =
      min(kBlock, (16 << 10) / (Unpacked::kPanels * kPanel * sizeof(typename Dot::Element)));
  static_assert(kType != AType::kInteger || kSlabK == kBlock, "a block with one scale of A must be one span");

 public:
  static constexpr CodeOrder kCodeOrder = {.is_signed = kIsSigned,
                                           .pairs_quads = Dot::kStepK == 4 && InPlace::kPairsQuads};
  static constexpr Index kMaxSpan = kType == AType::kIntegerByChunk || Dot::kSumsInInt16 ? kChunk
                                    : kIsAlwaysInPlace                                   ? V::kDecodedK
                                                                                         : kSlabK;

  static Index nr_panels(Index m) {
    return m <= 2 ? InPlace::kFewRowsPanels : max(InPlace::kPanels, Unpacked::kPanels);
  }

  template <class T>
  static void pack_a(const PackA& task) {
    constexpr CodeLimits kLimits = {kTraits.bias, a_limit(kCodes), Dot::factor(kCodes)};
    if (is_in_place(task.a)) return pack_rows<InPlace>(task, kLimits, load_row_of_x<V, T>);
    if constexpr (!kIsAlwaysInPlace) pack_rows<Unpacked>(task, kLimits, load_row_of_x<V, T>);
  }

  static void multiply(const Operands& gemm) {
    if (!gemm.accumulate) clear_c<V>(gemm.c, gemm.a.m, gemm.panels);
    if (is_in_place(gemm.a)) {
      if constexpr (InPlace::kFewRowsPanels == InPlace::kPanels) {
        // These microkernels exist anyway, for activations with a scale for each chunk.
        if (kIsSigned && gemm.a.span == kChunk)
          return multiply_in_place<InPlace::kPanels, 1, kInPlaceRows, kIsSigned>(gemm);
        multiply_in_place<InPlace::kPanels, 1, kInPlaceRows>(gemm);
      } else if (gemm.a.m <= 2) {
        multiply_in_place<InPlace::kFewRowsPanels, 1, min(2, kInPlaceRows)>(gemm);
      } else if constexpr (kInPlaceRows > 2) {
        multiply_in_place<InPlace::kPanels, least_rows<InPlace>(3), kInPlaceRows>(gemm);
      }
    } else if constexpr (!kIsAlwaysInPlace) {
      multiply_unpacked(gemm);
    }
  }

 private:
  CPU_OPS_INLINE static bool is_in_place(const PackedA& a) {
    return kIsAlwaysInPlace || a.m <= max(kInPlaceRows, InPlace::kInPlaceReach * a.in_place_rows);
  }

  // The fewest rows that a row block has, in a GEMM of `m` rows or more. Rows are split evenly.
  template <class Tiles>
  static constexpr int least_rows(int m) {
    return Tiles::kRowMultiple > 1 ? 1 : min(m, (Tiles::kMaxRows + 1) / 2);
  }

  // Cuts the GEMM into passes of at most `max_k`, and calls visit(b, pass, a_k, a_span, c, prefetcher) for each.
  // `prefetch_steps` is how often that steps the prefetcher for each chunk.
  template <int kPanels, class Visit>
  CPU_OPS_INLINE static void for_each_pass(const Operands& gemm, Index max_k, Index prefetch_steps, Visit visit) {
    constexpr Index kColumns = kPanels * kPanel;
    constexpr Index kSpanFactors = kFactorKinds * kColumns;
    const Index span = gemm.a.span;
    const int span_shift = __builtin_ctzll(span);
    const Index chunks = ceil_div(gemm.panels, kPanels) * (gemm.k_end - gemm.k_begin) / kChunk;
    const bool scales_a = Dot::kIsInteger ? !gemm.a.has_row_scales : Dot::factor(kCodes) != 1;
    const Fold fold = gemm.a.has_sums ? Fold::kOffset : scales_a ? Fold::kScaleOfA : Fold::kScaleOfB;
    // With few rows, decoding takes a good part of the time, and memory would be idle meanwhile.
    const Index decode_steps = gemm.a.m <= 4 ? V::kDecodePrefetchSteps / gemm.a.m : 0;
    const Index decodes = chunks * kChunk / V::kDecodedK * kPanels;
    Prefetcher ahead(gemm.next, chunks * prefetch_steps + decodes * decode_steps, gemm.a.values.data,
                     V::kPrefetchStreams);
    alignas(kCacheLine) float factors[(V::kDecodedK / kTraits.min_group + kFirstChunkRow<V>)*kSpanFactors];

    for (Index first = 0; first < gemm.panels; first += kPanels) {
      const Index panels = min(kPanels, gemm.panels - first);
      for (Index k = gemm.k_begin; k < gemm.k_end;) {
        // A slice may start inside a block, but decoding stops at the block's end.
        const Index k_size = min(gemm.k_end - k, V::kDecodedK - (k & (V::kDecodedK - 1)));
        const Place place = place_of(*gemm.layout, k);
        const Decode decode = {gemm.layout, k, place.record, k_size, span, kColumns};
        StoredB<Dot, kCodes, kPanels> b = {.factors =
                                               factors + has_multipliers(kCodes) * kFirstChunkRow<V> * kSpanFactors};
        CPU_OPS_UNROLL
        for (int p = 0; p < kPanels; ++p) {
          const std::byte* const panel = gemm.b + (first + min(p, panels - 1)) * gemm.layout->panel_bytes;
          gemm.read_factors(decode, panel, factors + p * kPanel);
          for (Index step = 0; step < decode_steps; ++step) ahead.step();
          b.codes[p] = panel + place.chunk;
        }
        for (const Index end = k + k_size; k < end;) {
          // The last span of K may be short, and is then a pass by itself.
          const Index whole_spans = min(max_k, end - k) >> span_shift;
          const Pass pass = {.factors = factors + ((k - decode.k) >> span_shift) * kSpanFactors,
                             .spans = max(1, whole_spans),
                             .span = whole_spans > 0 ? span : end - k,
                             .panels = panels,
                             .c_stride = gemm.c.stride,
                             .fold = fold};
          const Index a_k = gemm.a_k + k - gemm.k_begin;
          visit(b, pass, a_k, a_k >> span_shift, gemm.c.data + first * kPanel, ahead);
          k += pass.spans * pass.span;
        }
      }
    }
  }

  // A round is a stride of B, or the smallest group if that is less. Where every span is that short, the microkernel
  // has no inner loop.
  template <class B, bool kHasShortSpans = false>
  static constexpr Round round_for() {
    const int k = min(B::kStrideK, kTraits.min_group);
    return {k, k == kTraits.min_group && (kHasShortSpans || kMaxSpan == kChunk || k < kChunk)};
  }

  template <int kPanels, int kLeastRows, int kMostRows, bool kHasShortSpans = false>
  static void multiply_in_place(const Operands& gemm) {
    using B = StoredB<Dot, kCodes, kPanels>;
    const RowBlocksFor<InPlace> blocks(gemm.a.m);
    const Index steps = blocks.count() * InPlace::template prefetch_steps<B>(blocks.rows(0)) * (kChunk / B::kStrideK);
    for_each_pass<kPanels>(gemm, V::kDecodedK, steps,
                           [&](B& b, const Pass& pass, Index a_k, Index a_span, float* c, Prefetcher& ahead)
                               CPU_OPS_INLINE_LAMBDA {
                                 run_row_blocks<InPlace, round_for<B, kHasShortSpans>(), kLeastRows, kMostRows>(
                                     gemm.a, blocks, a_k, a_span, b, pass, c, ahead);
                                 b.advance(pass.spans * pass.span / B::kStrideK);
                               });
  }

  using Stored = StoredB<Dot, kCodes, Unpacked::kPanels>;
  static constexpr int kSlabColumns = Stored::kColumns;
  static constexpr int kSlabVectors = kSlabColumns / V::kLanes;
  using Slab = UnpackedB<Dot, Unpacked::kPanels,
                         (Unpacked::kWinogradPairs > 0) ? kChunk : min(kTraits.min_group, 8 * Dot::kStepK)>;

  // For each vector of columns and each stride of the stored B.
  static constexpr int kUnpackPrefetches =
      ceil_div(max(0, Stored::kPrefetchSteps - Unpacked::kPanels * Stored::kStrideK / kChunk), kSlabVectors);

  static void multiply_unpacked(const Operands& gemm) {
    const RowBlocksFor<Unpacked> blocks(gemm.a.m);
    alignas(kCacheLine) std::uint32_t slab[kSlabK / Dot::kStepK * kSlabColumns];
    const Index steps =
        kUnpackPrefetches * kSlabVectors * (kChunk / Stored::kStrideK) +
        blocks.count() * Unpacked::template prefetch_steps<Slab>(blocks.rows(0)) * (kChunk / Slab::kStrideK);
    for_each_pass<Unpacked::kPanels>(
        gemm, kSlabK, steps,
        [&](Stored& b, const Pass& pass, Index a_k, Index a_span, float* c, Prefetcher& ahead) CPU_OPS_INLINE_LAMBDA {
          unpack(b, pass, slab, ahead);
          run_row_blocks<Unpacked, round_for<Slab>(), least_rows<Unpacked>(kInPlaceRows + 1), Unpacked::kMaxRows>(
              gemm.a, blocks, a_k, a_span, Slab{slab}, pass, c, ahead);
        });
  }

  // Unpacks the codes of a pass, and moves `stored` past them.
  [[gnu::noinline]] static void unpack(Stored& stored, const Pass& pass, std::uint32_t* __restrict slab,
                                       Prefetcher& prefetcher) {
    using Bits = typename V::Bits;
    constexpr int kSteps = Stored::kStrideK / Dot::kStepK;
    // A store might change the codes, as far as the compiler knows. So all the words of a line come before it.
    constexpr int kTogether = Unpacked::kWinogradPairs > 0 ? kSteps : 8 / Dot::kStepK;
    Stored b = stored;  // Local copies stay in registers.
    Prefetcher ahead = prefetcher;
    const Index span = pass.span;
    [[maybe_unused]] float* starts = pass.factors + kColumnStart * kSlabColumns;
    for (Index k = 0, left = 0, end = pass.spans * span; k < end; k += Stored::kStrideK, left -= Stored::kStrideK) {
      const bool starts_span = left == 0;
      if (starts_span) left = span;
      if (starts_span && k > 0) starts += kFactorKinds * kSlabColumns;
      CPU_OPS_UNROLL
      for (int v = 0; v < kSlabVectors; ++v) {
        CPU_OPS_UNROLL
        for (int i = 0; i < kUnpackPrefetches; ++i) ahead.step_along_row();
        CPU_OPS_UNROLL
        for (int first = 0; first < kSteps; first += kTogether) {
          Bits words[kTogether];
          CPU_OPS_UNROLL
          for (int i = 0; i < kTogether; ++i) words[i] = b.template word<Unpacked::kPairsQuads>(first + i, v);
          if constexpr (Unpacked::kWinogradPairs > 0) {
            const Bits before = starts_span ? Bits{} : read<Bits>(starts + v * V::kLanes);
            write(starts + v * V::kLanes, before + Winograd<Unpacked>::prepare_b(words, kTraits.bias));
          }
          CPU_OPS_UNROLL
          for (int i = 0; i < kTogether; ++i) write(slab + (first + i) * kSlabColumns + v * V::kLanes, words[i]);
        }
      }
      ahead.turn_at_row_end();
      b.advance();
      slab += kSteps * kSlabColumns;
    }
    stored = b;
    prefetcher = ahead;
  }
};

}  // namespace
}  // namespace cpu_ops::quantized
