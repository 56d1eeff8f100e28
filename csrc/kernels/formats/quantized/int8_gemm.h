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
#include "kernels/formats/quantized/groups.h"
#include "kernels/formats/quantized/int8_accumulators.h"

namespace cpu_ops::quantized {
namespace {

// V::kInt8NrPanels gives the shapes of these microkernels, as kNrPanels does for float ones.
template <class V, Code kCode>
struct Int8Microkernels {
  static constexpr int kBits = kCode == Code::kInt4 ? 4 : 8;
  static constexpr int kMaxRows = sizeof V::kInt8NrPanels / sizeof V::kInt8NrPanels[0];
  static constexpr int kRowMultiple = V::kRowMultiple;
  static constexpr int nr_panels(Index mr) { return V::kInt8NrPanels[mr - 1]; }
  using PackedA = typename Int8AccumulatorsOf<V, kBits, 1, 1>::PackedA;

  template <int kMr, int kPanels>
  [[gnu::noinline]] static void run(const QuantizedGemm& gemm, Index row, Index panel, Prefetcher& ahead) {
    constexpr Index kNr = kPanels * kPanel;
    const Layout& layout = *gemm.layout;
    const Index c_stride = gemm.c.stride;
    const Index c_offset = row * c_stride + panel * kPanel;
    const Rows<float> partial = {gemm.partial + c_offset, c_stride};
    const Index a_stride_bytes = gemm.a.stride * kBytes<PackedA>;
    const std::byte* const first_a = gemm.a.data + row * a_stride_bytes;
    const std::byte* const first_code = gemm.b + panel * layout.panel_bytes + layout.codes_at;

    for_each_group_part(gemm, layout.k, [&](const GroupPart& part) CPU_OPS_INLINE_LAMBDA {
      const Rows<const std::byte> a = {first_a + (part.k_begin - gemm.k_begin) * kBytes<PackedA>, a_stride_bytes};
      const Rows<const std::byte> b = {first_code + part.k_begin * kBytesPerK<kCode>, layout.panel_bytes};
      if (!kHasInlinePath || part.continues_group || !part.ends_group || gemm.a_zero_points) {
        multiply_part<kMr, kPanels>(a, b, part, partial, ahead);
        return finish_part(gemm, part, row, kMr, panel * kPanel, kNr);
      }
      // This does the work of those two calls inline and unrolled, for a whole group and symmetric activations. Groups
      // of int4 codes are short, so the calls would be a large share of their time.
      Int8AccumulatorsOf<V, kBits, kMr, kPanels> acc;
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

 private:
  using Bits = typename V::Bits;

  // Only Int4ChunkAccumulators take the inline path, since their int32 sums are in memory anyway. The other kinds keep
  // theirs in registers, and GCC would spill them to make room for the code around the loop.
  static constexpr bool kHasInlinePath = kBits == 4 && !V::kHasByteDot;

  CPU_OPS_INLINE static auto to_floats(Bits x) {
    return __builtin_convertvector(bit_cast<typename V::Ints>(x), typename V::Floats);
  }

  // The inner loop. `k_size` must be a positive multiple of kChunk.
  template <class Accumulators>
  CPU_OPS_INLINE static void loop_over_k(Accumulators& acc, Rows<const std::byte> a, Rows<const std::byte> b,
                                         Index k_size, Prefetcher& prefetcher) {
    Prefetcher ahead = prefetcher;  // A local copy stays in registers.
    if (k_size <= 0) __builtin_unreachable();
    for (; k_size > 0; k_size -= Accumulators::kUnrollK) {
      acc.add(a, b, ahead);
      a.data += Accumulators::kUnrollK * kBytes<PackedA>;
      b.data += Accumulators::kUnrollK * kBytesPerK<kCode>;
    }
    prefetcher = ahead;
  }

  // Leaves sum(a * b) in `partial`, on top of any earlier parts of the group. It is never inlined, because its loop
  // would then run short of general-purpose registers.
  template <int kMr, int kPanels>
  [[gnu::noinline]] static void multiply_part(Rows<const std::byte> a, Rows<const std::byte> b, const GroupPart& part,
                                              Rows<float> partial, Prefetcher& ahead) {
    Int8AccumulatorsOf<V, kBits, kMr, kPanels> acc;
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
  [[gnu::noinline]] static void finish_part(const QuantizedGemm& gemm, GroupPart part, Index row, Index rows,
                                            Index column, Index columns) {
    for (Index n = column; n < column + columns; n += V::kLanes) {
      const GroupRecord<V> record(*gemm.layout, part, n / kPanel, n % kPanel);
      const auto zero_codes = bit_cast<Bits>(record.zero_codes());  // zb
      for (Index r = row; r < row + rows; ++r) {
        const Index at = r * gemm.c.stride + n;
        Bits sum = read<Bits>(gemm.partial + at) - zero_codes * sum_of_a(gemm, part, r);
        if (part.ends_group) {
          if (gemm.a_zero_points)
            sum -= record.centered_code_sums() * static_cast<std::uint32_t>(gemm.a_zero_points[r]);
          add_scaled<V>(gemm.c.data + at, to_floats(sum), record.scales());
        } else {
          write(gemm.partial + at, sum);
        }
      }
    }
  }
};

template <class V, Code kCode>
void multiply_int8_inputs(const QuantizedGemm& gemm) {
  GemmLoops<Int8Microkernels<V, kCode>>::multiply(gemm, (gemm.k_end - gemm.k_begin) / kCodeKPerPrefetch<kCode>);
}

}  // namespace
}  // namespace cpu_ops::quantized
