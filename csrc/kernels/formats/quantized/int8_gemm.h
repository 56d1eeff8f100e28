// The GEMM of int8 activations and an integer weight: W8A8 and W4A8.
//
// The inner loop multiplies the integers as they are stored, and the zero points are taken out afterwards. With a and b
// as stored, and za and zb the stored values that stand for zero, a group's sum is
//
//   sum((a - za) * (b - zb)) = sum(a * b) - zb * sum(a) - za * sum(b - zb)
//
// quantize_a() provides sum(a), and the group's record holds sum(b - zb). The three terms may wrap round in 32 bits,
// so they are combined as unsigned numbers. The result fits int32, because packing refuses a group so long that
// it might not (kMaxGroupSize). Partial sums are int32 bits, though they are kept in the float buffers that C also
// uses.
#pragma once

#include "kernels/formats/quantized/gemm_loops.h"
#include "kernels/formats/quantized/int8_symmetric.h"

namespace cpu_ops::quantized {
namespace {

// The microkernels for any weight and any range of K.
template <class V, Code kCode>
struct Int8Microkernels : Int8Shapes<V, kCode> {
  using Shapes = Int8Shapes<V, kCode>;

  template <int kMr, int kPanels>
  [[gnu::noinline]] static void run(const QuantizedGemm& gemm, Index row, Index panel, Prefetcher& ahead) {
    using Accumulators = typename Shapes::template Accumulators<kMr, kPanels>;
    constexpr Index kNr = Accumulators::kColumns;
    const Layout& layout = *gemm.layout;
    const Index c_stride = gemm.c.stride;
    const Index c_offset = row * c_stride + panel * kPanel;
    const auto first_a = Shapes::template first_a<kMr>(gemm, row);

    CPU_OPS_ROLLED
    for (Index column = 0; column < kPanels * kPanel; column += kNr) {
      const Rows<float> partial = {gemm.partial + c_offset + column, c_stride};
      const Rows<const std::byte> first_b = Shapes::first_codes(gemm, panel, column);
      for_each_group_part(gemm, layout.k, [&](const GroupPart& part) CPU_OPS_INLINE_LAMBDA {
        const Index k = part.k_begin - gemm.k_begin;
        auto a = first_a;
        a.advance(k * kBytes<typename Shapes::PackedA>);
        const Rows<const std::byte> b = {first_b.data + k * kBytesPerK<kCode>, first_b.stride};
        if (!kHasInlinePath || part.continues_group || !part.ends_group || gemm.a_zero_points) {
          multiply_part<kMr, kPanels>(a, b, part, partial, ahead);
          return finish_part(gemm, part, row, kMr, panel * kPanel + column, kNr);
        }
        // This does the work of those two calls inline and unrolled, for a whole group and symmetric activations.
        // Groups of int4 codes are short, so the calls would be a large share of their time.
        Accumulators acc;
        acc.load(nullptr, 0, /*accumulate=*/false);
        loop_over_k(acc, a, b, part.size(), ahead);
        float sums[kMr][kNr];  // int32 bits.
        acc.store(sums[0], kNr);
        Bits a_sums[kMr];
        CPU_OPS_UNROLL
        for (int r = 0; r < kMr; ++r) a_sums[r] = sum_of_a(gemm, part, row + r);
        float* const c = gemm.c.data + c_offset;
        CPU_OPS_UNROLL
        for (int n = 0; n < kNr; n += V::kLanes) {
          const GroupRecord<V> record(layout, part, panel + n / kPanel, n % kPanel);
          const auto zero_codes = bit_cast<Bits>(record.zero_codes());  // zb
          const auto scales = record.scales();
          CPU_OPS_UNROLL
          for (int r = 0; r < kMr; ++r) {
            add_scaled<V>(c + r * c_stride + n, to_floats(read<Bits>(&sums[r][n]) - zero_codes * a_sums[r]), scales);
          }
        }
      });
    }
  }

 private:
  using Bits = typename V::Bits;
  using Floats = typename V::Floats;
  static constexpr int kShift = Shapes::Operands::kCodeShift;

  // Only Int4ChunkAccumulators take the inline path, since their int32 sums are in memory anyway. The other kinds keep
  // theirs in registers, and GCC would spill them to make room for the code around the loop.
  static constexpr bool kHasInlinePath = kCode == Code::kInt4 && !V::kHasByteDot;

  CPU_OPS_INLINE static Floats to_floats(Bits x) { return V::template from_fixed_point<kShift>(x); }

  // The inner loop. `k_size` must be a positive multiple of kChunk.
  template <class Accumulators, class Block>
  CPU_OPS_INLINE static void loop_over_k(Accumulators& acc, Block a, Rows<const std::byte> b, Index k_size,
                                         Prefetcher& prefetcher) {
    Prefetcher ahead = prefetcher;  // A local copy stays in registers.
    if (k_size <= 0) __builtin_unreachable();
    for (; k_size > 0; k_size -= Accumulators::kUnrollK) Shapes::step(acc, a, b, ahead);
    prefetcher = ahead;
  }

  // Leaves sum(a * b) in `partial`, on top of any earlier parts of the group. It is never inlined, because its loop
  // would then run short of general-purpose registers.
  template <int kMr, int kPanels, class Block>
  [[gnu::noinline]] static void multiply_part(Block a, Rows<const std::byte> b, const GroupPart& part,
                                              Rows<float> partial, Prefetcher& ahead) {
    typename Shapes::template Accumulators<kMr, kPanels> acc;
    acc.load(partial.data, partial.stride, part.continues_group);
    loop_over_k(acc, a, b, part.size(), ahead);
    acc.store(partial.data, partial.stride);
  }

  // Returns sum(a) for one row of A and one part of a group, in every lane. Adding Bits{} broadcasts a scalar.
  CPU_OPS_INLINE static Bits sum_of_a(const QuantizedGemm& gemm, const GroupPart& part, Index row) {
    const auto prefix_sum = [&](std::size_t k) CPU_OPS_INLINE_LAMBDA {
      return read<std::uint32_t>(gemm.a_prefix_sums.data + row * gemm.a_prefix_sums.stride + k / kChunk) + Bits{};
    };
    return prefix_sum(part.k_end - gemm.k_begin) - prefix_sum(part.k_begin - gemm.k_begin);
  }

  // Subtracts zb * sum(a) from the sums that multiply_part() left. If the group ends with this part, it also subtracts
  // za * sum(b - zb), and adds the scaled result to C.
  [[gnu::noinline]] static void finish_part(const QuantizedGemm& arguments, GroupPart part, Index row, Index rows,
                                            Index column, Index columns) {
    // Without this copy, the compiler would have to assume that each store might change the arguments.
    const QuantizedGemm gemm = arguments;
    for (Index n = column; n < column + columns; n += V::kLanes) {
      const GroupRecord<V> record(*gemm.layout, part, n / kPanel, n % kPanel);
      const Bits zero_codes = bit_cast<Bits>(record.zero_codes()) << kShift;  // zb
      const Bits code_sums = gemm.a_zero_points ? record.centered_code_sums() << kShift : Bits{};
      const Floats scales = record.scales();
      for (Index r = row; r < row + rows; ++r) {
        const Index at = r * gemm.c.stride + n;
        Bits sum = read<Bits>(gemm.partial + at) - zero_codes * sum_of_a(gemm, part, r);
        if (part.ends_group) {
          if (gemm.a_zero_points) sum -= code_sums * static_cast<std::uint32_t>(gemm.a_zero_points[r]);
          add_scaled<V>(gemm.c.data + at, to_floats(sum), scales);
        } else {
          write(gemm.partial + at, sum);
        }
      }
    }
  }
};

template <class V, Code kCode>
void multiply_int8_inputs(const QuantizedGemm& gemm) {
  using Shapes = Int8Shapes<V, kCode>;
  const Index mr = typename Shapes::Blocks(gemm.m).rows(0);
  const Index prefetch_steps = (gemm.k_end - gemm.k_begin) / Shapes::k_per_prefetch(mr);
  if constexpr (Shapes::Operands::kHasSymmetricPath) {
    using Symmetric = SymmetricMicrokernels<V, kCode>;
    if (Symmetric::can_run(gemm)) return GemmLoops<Symmetric>::multiply(gemm, prefetch_steps);
  }
  if (!gemm.accumulate) clear_c<V>(gemm.c, gemm.m, gemm.panels);
  GemmLoops<Int8Microkernels<V, kCode>>::multiply(gemm, prefetch_steps);
}

}  // namespace
}  // namespace cpu_ops::quantized
