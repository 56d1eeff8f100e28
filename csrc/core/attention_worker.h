// One worker's walk of a block of rows along their context.
#pragma once

#include "core/attention_plan.h"

namespace cpu_ops {

class AttentionWorker {
 public:
  // Gives the block that this worker has after its present one, if any. It is asked as late as prefetching allows.
  using Following = std::function<const RowBlock*()>;

  AttentionWorker(Arena& arena, const Kernels& kernels, const Attention& call, Index max_rows,
                  Following following = {});

  // Floats from one row's softmax state to the next.
  static Index state_stride(const Attention& call) { return kStateValues + round_up(call.head_size, kPanel); }

  // All of a block, from its queries to its outputs.
  void run_whole(const RowBlock& block);

  // The steps of that, for a block whose spans go to different workers.
  void load(const RowBlock& block);
  void attend_span(const RowBlock& block, Index span, float* states);
  void clear(const RowBlock& block, float* states) const;
  void merge(const RowBlock& block, float* states, const float* later) const;
  void store(const RowBlock& block, const float* states) const;

 private:
  // These say where the tokens of one tile are.
  void find_paged(const RowBlock& block, Index start, Runs& runs) const;
  void find_next(const RowBlock& block, Index start, Runs& runs) const;
  void stage_dense(const RowBlock& block, Index start, Runs& runs) const;

  const AttentionKernels& kernels_;
  Index bytes_;  // Of an element of the queries.
  const Attention& call_;
  Index stride_;
  std::byte* queries_;
  QueryRow* row_info_;
  float* total_;
  float* partial_;
  std::byte* staged_;  // A tile of dense keys and values, as a cache block.
  Following following_;
};

}  // namespace cpu_ops
