// The requests of a step, as a recurrent layer sees them.
#pragma once

#include <span>

#include "core/context.h"

namespace cpu_ops {

// The tokens of all requests follow each other. Each request owns one page, which holds its state between steps.
struct RecurrentBatch {
  Index tokens = 0;  // Those past the last request are padding, and get zeros.
  std::span<const std::int32_t> query_start_loc;
  std::span<const std::int32_t> seq_lens;  // The tokens that each request has seen, with those of this step.
  std::span<const std::int32_t> pages;     // No two requests may have the same.
  Index page_count = 0;

  [[nodiscard]] Index requests() const { return std::ssize(seq_lens); }
  [[nodiscard]] Interval tokens_of(Index request) const {
    return {query_start_loc[request], query_start_loc[request + 1]};
  }

  // A request that starts in this step starts from zeros, whatever an earlier owner has left in its page.
  [[nodiscard]] bool starts_now(Index request) const { return seq_lens[request] == tokens_of(request).size(); }

  // Refuses a batch that does not fit its tokens or the pages. The page of a request with no tokens is never used.
  void check(const char* op) const;

  void clear_padding(std::byte* out, Index token_bytes) const;
};

}  // namespace cpu_ops
