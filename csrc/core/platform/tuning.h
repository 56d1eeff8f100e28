// The numbers that make the kernels fast on one microarchitecture. An ISA says what a CPU can run; this says how to cut
// up the work for it. No entry changes a bit of any result, so all of them are safe to tune.
#pragma once

#include "core/platform/cpu.h"

namespace cpu_ops {

// The defaults were measured on Zen 3. They are given relative to the cache sizes where possible, so that they are
// reasonable on any CPU. docs/internals/gemm.md explains MC, NC, KC and slices.
struct Tuning {
  const char* name = "generic";

  // Reading a weight or a cached token from memory takes as long as multiplying it by this many rows.
  Index rows_per_read = 4;

  // The least work for which waking one more thread pays. Waking one takes a few microseconds.
  Index weights_per_worker = 1 << 15;    // Weights read by a GEMM of up to rows_per_read rows.
  Index attention_per_worker = 1 << 16;  // Multiply-adds of attention.
  Index kv_writes_per_worker = 1 << 11;  // Key elements. Few, since one token's key is scattered over many cache lines.

  // The size of a GEMM task. It packs A once for all its columns, and reads B once for all its rows. At these sizes
  // each of the two costs about 1% of the arithmetic, and C still fits in L2 beside A.
  Index mc = 96;
  Index nc_panels = 32;

  // NC if packed A fits in L2 for all of K. A worker then reuses it from task to task, so tasks can be narrow, which
  // helps the workers to finish together. Consecutive tasks stay on the same rows for at most stripe_panels.
  Index narrow_nc_panels = 8;
  Index stripe_panels = 128;

  // The same two limits for formats that prefer wide tasks.
  Index wide_nc_panels = 64;
  Index wide_stripe_panels = 512;

  // If more than this many workers of a node would round the same rows of A, they share that work. It costs one more
  // barrier, and takes enough rows for several blocks of MR.
  Index shared_a_workers = 4;
  Index shared_a_rows = 8;

  // The share of L2 that packed A may fill. It sets KC.
  double a_block_l2 = 0.375;

  // The size of a slice of B, as a multiple of the size of L1 or L2. The next slice is prefetched while this one is
  // multiplied, so this is also the prefetch distance. Slices larger than L1 are deliberate: reading B from L2 costs
  // less than loading and storing C more often.
  double packed_slice_l1 = 3;
  double quantized_slice_l1 = 2;
  double plain_slice_l1 = 0.5;
  double in_place_slice_l2 = 0.25;
  Index transposed_slice_k = 256;  // For a plain weight that is stored as [K, N]. This one is in values of K.

  // A GEMM that reads at least this many packed panels side by side, in one pass, is fastest with no software prefetch.
  Index hardware_prefetch_streams = 4;

  // Up to this many rows, a weight that is stored as [K, N] is read in place, not packed.
  Index transposed_in_place_rows = 16;

  // Up to this many rows, or a multiple for some types, avx512_bf16 unpacks integer codes in registers, and not into
  // L1.
  Index quantized_in_place_rows = 12;

  // An attention task has between these numbers of rows. Its queries and softmax states fill at most this share of L2.
  Index attention_min_rows = 24;
  Index attention_max_rows = 192;
  double attention_rows_l2 = 1.0 / 3;

  // MoE takes its tokens in batches with about this many rows for each expert. Every batch reads the weights again,
  // and larger ones take more memory.
  Index moe_rows_per_expert = 256;

  // Whether bfloat16 weights are compressed by default, because that was measured to speed up decode.
  bool compress_bfloat16 = false;
};

// The record for a CPU, or the generic one if it has none.
const Tuning& tuning_for(const CpuModel& cpu);

// `share` of a cache of `bytes`.
inline Index share_of(Index bytes, double share) { return static_cast<Index>(static_cast<double>(bytes) * share); }

}  // namespace cpu_ops
