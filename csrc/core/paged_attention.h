// Attention over a batch as vLLM describes it.
#pragma once

#include "core/attention.h"

namespace cpu_ops {

struct PagedBatch {
  Index tokens = 0;
  Heads<const std::byte> query;
  std::byte* out = nullptr;  // Dense. Tokens past the last request are padding, and get zeros.
  std::span<const std::int32_t> query_start_loc;
  std::span<const std::int32_t> seq_lens;
  Rows<const std::int32_t> block_table;
  Index table_width = 0;
};

// Checks the batch against the cache, and runs `call` with the batch's requests.
// Entries of the block table that no query sees are neither checked nor read.
void paged_attention(const Context& context, Attention call, const PagedBatch& batch);

}  // namespace cpu_ops
