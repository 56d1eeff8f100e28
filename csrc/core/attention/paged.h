// Prepares and runs attention over a paged KV cache, for a batch in the form that vLLM gives it.
#pragma once

#include "core/attention/attention.h"

namespace cpu_ops {

// docs/api.md describes these arrays.
struct PagedBatch {
  Index tokens = 0;
  Heads<const std::byte> query;
  std::byte* out = nullptr;  // Contiguous. Tokens past the last request are padding, and get zeros.
  std::span<const std::int32_t> query_start_loc;
  std::span<const std::int32_t> seq_lens;
  Rows<const std::int32_t> block_table;
  Index table_width = 0;
};

// A batch that has been checked, and cut into tasks.
struct PagedSchedule {
  std::span<Request> requests;  // In the order in which they run.
  AttentionSchedule tasks;
};

// A layer that has a cache, prepared for any batch within some limits. It is immutable.
class PagedAttentionPlan {
 public:
  PagedAttentionPlan(const Context& context, const AttentionLayer& layer, const BatchLimits& limits);

  // The workspace starts with room for a schedule.
  [[nodiscard]] Index schedule_bytes() const;
  [[nodiscard]] Index workspace_bytes() const { return schedule_bytes() + attention_.workspace_bytes(); }

  // Refuses a batch that does not fit the cache or the limits. Entries of the block table that no query attends to are
  // neither checked nor read. The result points into `memory`.
  [[nodiscard]] PagedSchedule schedule(const PagedBatch& batch, std::byte* memory) const;

  // Whether the two plans, if they have the same context, make the same of every batch.
  [[nodiscard]] bool schedules_like(const PagedAttentionPlan& other) const;

  // The schedule may have been made by a like plan, for a batch with other queries and outputs. Allocates nothing.
  void run(const PagedBatch& batch, const PagedSchedule& schedule, std::byte* workspace) const;

  void run(const PagedBatch& batch, std::byte* workspace) const { run(batch, schedule(batch, workspace), workspace); }

 private:
  AttentionLayer layer_;
  BatchLimits limits_;
  bool checks_only_;
  AttentionPlan attention_;
};

// Prepares and runs, in the context's workspace.
void paged_attention(const Context& context, const AttentionLayer& layer, const PagedBatch& batch);

}  // namespace cpu_ops
