// The block of C to which a microkernel adds each finished span, and the two places where it can be meanwhile.
//
// update(f) replaces each vector t by f(r, j, t), where r and j are its row set and column set. It takes the column
// sets in order, and within one the row sets. Only the first `panels` panels exist in C.
#pragma once

#include "kernels/simd/vector.h"

namespace cpu_ops::quantized {
namespace {

// In C itself. Block must be VectorAccumulators.
template <class V, class Block>
class TotalsInC {
 public:
  struct Memory {};

  CPU_OPS_INLINE TotalsInC(Memory& /*memory*/, Rows<float> c, Index panels) : c_(c), panels_(panels) {}

  template <class Update>
  CPU_OPS_INLINE void update(Update f) const {
    float* rows[Block::kRowSets];
    float* row = c_.data;
    CPU_OPS_UNROLL
    for (int r = 0; r < Block::kRowSets; ++r, row += c_.stride) {
      // Hides the pointer from GCC, which would work out the address of every vector before the loop, and spill those.
      asm volatile("" : "+r"(row));
      rows[r] = row;
    }
    CPU_OPS_UNROLL
    for (int v = 0; v < Block::kColumnSets; ++v) {
      if (v % Block::kPerPanel == 0 && !Block::exists(v, panels_)) [[unlikely]]
        break;
      CPU_OPS_UNROLL
      for (int r = 0; r < Block::kRowSets; ++r) {
        V::store(rows[r] + v * V::kLanes, f(r, v, V::load(rows[r] + v * V::kLanes)));
      }
    }
  }

  CPU_OPS_INLINE void finish() const {}

 private:
  Rows<float> c_;
  Index panels_;
};

// In a copy, until finish(). Up to kHeld of its vectors are in registers, and the others lie together in memory. Given
// the choice, GCC would spill accumulators to keep more of it in registers.
template <class V, class Block, int kHeld>
class TotalsInCopy {
 public:
  using Floats = typename V::Floats;
  static constexpr int kRows = Block::kRowSets;
  static constexpr int kVectors = kRows * Block::kColumnSets;
  static constexpr int kInMemory = round_up(max(0, kVectors - kHeld), 2);  // In pairs, which ARM moves at once.
  static_assert(kInMemory <= kVectors);

  // The caller provides this. If it were a member, the compiler would keep all the members in memory.
  using Memory = Floats[max(1, kInMemory)];

  CPU_OPS_INLINE TotalsInCopy(Memory& memory, Rows<float> c, Index panels)
      : in_memory_(memory), c_(c), panels_(panels) {
    Block block;
    block.load_panels(c, panels);
    CPU_OPS_UNROLL
    for (int i = 0; i < kVectors; ++i) at(i) = block.at(i % kRows, i / kRows);
    keep_in_memory();
  }

  template <class Update>
  CPU_OPS_INLINE void update(Update f) {
    keep_in_memory();
    CPU_OPS_UNROLL
    for (int i = 0; i < kInMemory; i += 2) {
      Floats first;
      Floats second;
      V::load_pair(&at(i), first, second);
      first = f(i % kRows, i / kRows, first);
      second = f((i + 1) % kRows, (i + 1) / kRows, second);
      V::pair_up(first, second);
      at(i) = first;
      at(i + 1) = second;
    }
    keep_in_memory();
    CPU_OPS_UNROLL
    for (int i = kInMemory; i < kVectors; ++i) at(i) = f(i % kRows, i / kRows, at(i));
  }

  CPU_OPS_INLINE void finish() {
    Block block;
    CPU_OPS_UNROLL
    for (int i = 0; i < kVectors; ++i) block.at(i % kRows, i / kRows) = at(i);
    block.store_panels(c_, panels_);
  }

 private:
  CPU_OPS_INLINE Floats& at(int i) { return i < kInMemory ? in_memory_[i] : in_registers_[i - kInMemory]; }

  CPU_OPS_INLINE void keep_in_memory() {
    if constexpr (kInMemory > 0) asm volatile("" : "+m"(in_memory_));
  }

  Memory& in_memory_;
  Floats in_registers_[max(1, kVectors - kInMemory)];
  Rows<float> c_;
  Index panels_;
};

}  // namespace
}  // namespace cpu_ops::quantized
