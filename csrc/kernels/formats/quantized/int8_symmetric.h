// The int8 microkernels for the usual case: whole groups, and no zero points in the weight or in the activations.
//
// A group of 32 has only four to eight multiply instructions for each accumulator, so what follows them matters as much
// as they do. Here a group's sums go from their registers straight into a dense copy of the block of C, with no call
// between two groups. The arithmetic is that of int8_gemm.h, and so are the bits.
#pragma once

#include "kernels/formats/quantized/groups.h"
#include "kernels/formats/quantized/int8_shapes.h"

namespace cpu_ops::quantized {
namespace {

// The block of C to which a microkernel adds its groups. Up to kSpare of its vectors are in registers, and the others
// in memory. Given the choice, GCC would spill accumulators to keep more of it in registers.
template <class V, class Block, int kSpare>
class ScaledSums {
 public:
  using Floats = typename V::Floats;

  static constexpr int kVectors = Block::kRegisters;
  static constexpr int kInMemory = round_up(max(0, kVectors - kSpare), 2);  // In pairs, which ARM moves at once.
  static_assert(kInMemory <= kVectors);

  // The caller provides this. If it were a member, the compiler would keep all the members in memory.
  using Memory = Floats[max(1, kInMemory)];

  CPU_OPS_INLINE ScaledSums(Memory& memory, const float* c, Index stride, bool accumulate) : in_memory_(memory) {
    Block block;
    block.load(c, stride, accumulate);
    CPU_OPS_UNROLL
    for (int i = 0; i < kVectors; ++i) at(i) = block[i];
    keep_in_memory();
  }

  // Adds value(i) * scales[i] to each vector i.
  template <class Value>
  CPU_OPS_INLINE void add(Value value, Block scales) {
    const auto added = [&](int i, Floats before) CPU_OPS_INLINE_LAMBDA { return V::fma(value(i), scales[i], before); };
    keep_in_memory();
    CPU_OPS_UNROLL
    for (int i = 0; i < kInMemory; i += 2) {
      Floats first = at(i);
      Floats second = at(i + 1);
      V::pair_up(first, second);
      first = added(i, first);
      second = added(i + 1, second);
      V::pair_up(first, second);
      at(i) = first;
      at(i + 1) = second;
    }
    keep_in_memory();
    CPU_OPS_UNROLL
    for (int i = kInMemory; i < kVectors; ++i) at(i) = added(i, at(i));
  }

  CPU_OPS_INLINE void store(float* c, Index stride) {
    Block block;
    CPU_OPS_UNROLL
    for (int i = 0; i < kVectors; ++i) block[i] = at(i);
    block.store(c, stride);
  }

 private:
  CPU_OPS_INLINE Floats& at(int i) { return i < kInMemory ? in_memory_[i] : in_registers_[i - kInMemory]; }

  CPU_OPS_INLINE void keep_in_memory() {
    if constexpr (kInMemory > 0) asm volatile("" : "+m"(in_memory_));
  }

  Memory& in_memory_;
  Floats in_registers_[max(1, kVectors - kInMemory)];
};

template <class V, Code kCode>
struct SymmetricMicrokernels : Int8Shapes<V, kCode> {
  using Shapes = Int8Shapes<V, kCode>;
  using Operands = typename Shapes::Operands;

  CPU_OPS_INLINE static bool can_run(const QuantizedGemm& gemm) {
    const Index group_size = gemm.layout->group_size;
    const bool has_zero_points = gemm.layout->zero_points_at > 0 || gemm.a_zero_points;
    return !has_zero_points && gemm.k_begin % group_size == 0 && gemm.k_end % group_size == 0;
  }

  template <int kMr, int kPanels>
  [[gnu::noinline]] static void run(const QuantizedGemm& gemm, Index row, Index panel, Prefetcher& prefetcher) {
    using Accumulators = typename Shapes::template Accumulators<kMr, kPanels>;
    using Block = typename Accumulators::Scaled;
    using Total = ScaledSums<V, Block, Accumulators::kSpareRegisters>;
    const Layout layout = *gemm.layout;
    const Index steps_per_group = layout.group_size / Accumulators::kUnrollK;
    const std::byte* const records = gemm.b + panel * layout.panel_bytes;
    const std::byte* const first_record = records + gemm.k_begin / layout.group_size * layout.record_bytes;
    const std::byte* const records_end = records + gemm.k_end / layout.group_size * layout.record_bytes;
    Prefetcher ahead = prefetcher;  // A local copy stays in registers.

    CPU_OPS_ROLLED
    for (Index column = 0; column < kPanels * kPanel; column += Accumulators::kColumns) {
      float* const c = gemm.c.data + row * gemm.c.stride + panel * kPanel + column;
      auto a = Shapes::template first_a<kMr>(gemm, row);
      Rows<const std::byte> b = Shapes::first_codes(gemm, panel, column);
      Rows<const std::int32_t> a_sums = gemm.a_prefix_sums;
      a_sums.data += row * a_sums.stride;
      typename Total::Memory memory;
      Total total(memory, c, gemm.c.stride, gemm.accumulate);

      const std::byte* record = first_record;
      do {
        Accumulators acc;
        acc.load(nullptr, 0, /*accumulate=*/false);
        Index steps = steps_per_group;
        do {
          Shapes::step(acc, a, b, ahead);
          // Hides the strides of these three from GCC, which would otherwise work out their final values beside the
          // loop.
          asm("" : "+r"(a.data), "+r"(b.data), "+r"(steps));
        } while (--steps != 0);
        Block sums = in_order_of<Block, kMr>(acc);
        remove_code_offset<kMr>(sums, a_sums, layout.group_size / kChunk);
        const auto as_floats = [&](int i) CPU_OPS_INLINE_LAMBDA {
          return V::template from_fixed_point<Operands::kCodeShift>(bit_cast<Bits>(sums[i]));
        };
        total.add(as_floats, scales_of<Block>(layout, record, column));
        record += layout.record_bytes;
      } while (record != records_end);
      total.store(c, gemm.c.stride);
    }
    prefetcher = ahead;
  }

 private:
  using Bits = typename V::Bits;
  using Floats = typename V::Floats;

  // The sums of `acc`, arranged as those of a Block are. The array costs nothing: the compiler keeps it in registers.
  template <class Block, int kMr, class Accumulators>
  CPU_OPS_INLINE static Block in_order_of(Accumulators& acc) {
    if constexpr (std::is_base_of_v<Block, Accumulators>) {
      return acc;
    } else {
      float rows[kMr * Block::kColumns];
      acc.store(rows, Block::kColumns);
      Block block;
      block.load(rows, Block::kColumns, /*accumulate=*/true);
      return block;
    }
  }

  // A Block in which every row holds the scales of one group, from `column` of the record's panel on.
  template <class Block>
  CPU_OPS_INLINE static Block scales_of(const Layout& layout, const std::byte* record, Index column) {
    Floats row[Block::kColumns / V::kLanes];
    with_scale_type(layout, [&]<class Scale>(Scale /*type*/) CPU_OPS_INLINE_LAMBDA {
      CPU_OPS_UNROLL
      for (int n = 0; n < Block::kColumns; n += V::kLanes) {
        row[n / V::kLanes] = V::load(as<Scale>(record + n / kPanel * layout.panel_bytes) + column + n % kPanel);
      }
    });
    Block scales;
    scales.load(reinterpret_cast<const float*>(row), /*stride=*/0, /*accumulate=*/true);
    return scales;
  }

  // Subtracts kCodeOffset * sum(a) from each row, and moves the prefix sums of A on to the next group.
  template <int kMr, class Block>
  CPU_OPS_INLINE static void remove_code_offset(Block& block, Rows<const std::int32_t>& prefix_sums, Index chunks) {
    if constexpr (Operands::kCodeOffset != 0) {
      CPU_OPS_UNROLL
      for (int r = 0; r < kMr; ++r) {
        const std::int32_t* const of_row = prefix_sums.data + r * prefix_sums.stride;
        const Bits excess = static_cast<std::uint32_t>(of_row[chunks] - of_row[0]) * Operands::kCodeOffset + Bits{};
        CPU_OPS_UNROLL
        for (Floats& sum : block.sums[r]) sum = bit_cast<Floats>(bit_cast<Bits>(sum) - excess);
      }
      prefix_sums.data += chunks;
    }
  }
};

}  // namespace
}  // namespace cpu_ops::quantized
