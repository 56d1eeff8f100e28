// The requests of a step, as a recurrent layer sees them.
#pragma once

#include <span>

#include "core/context.h"

namespace cpu_ops {

// The tokens of all requests follow each other.
//
// A request's last tokens may be drafts. They get their results, but run on a copy of its state, since they may be
// rejected. So their inputs are saved, and those that are accepted run again, as plain tokens.
struct RequestRows {
  Index tokens = 0;  // Those past the last request are padding, and get zeros.
  std::span<const std::int32_t> query_start_loc;
  std::span<const std::int32_t> drafts;  // How many each request has. It may be empty.

  [[nodiscard]] Index requests() const { return std::ssize(query_start_loc) - 1; }
  [[nodiscard]] Interval tokens_of(Index request) const {
    return {query_start_loc[request], query_start_loc[request + 1]};
  }
  [[nodiscard]] Interval drafts_of(Index request) const {
    const Index end = query_start_loc[request + 1];
    return {end - (drafts.empty() ? 0 : drafts[request]), end};
  }

  void check_rows(const char* op) const;
  void clear_padding(std::byte* out, Index token_bytes) const;

  // Copies the drafts' rows of x to the first rows of `saved`, which has `capacity`. The strides are in bytes.
  void save_drafts(Rows<const std::byte> x, Rows<std::byte> saved, Index row_bytes, Index capacity) const;
};

// Each request owns one page, which holds its state between steps.
struct RecurrentBatch : RequestRows {
  std::span<const std::int32_t> seq_lens;  // The tokens that each request has seen, with those of this step.
  std::span<const std::int32_t> pages;     // No two requests may have the same.
  Index page_count = 0;

  // A request that starts in this step starts from zeros, whatever an earlier owner has left in its page.
  [[nodiscard]] bool starts_now(Index request) const { return seq_lens[request] == tokens_of(request).size(); }

  // Refuses a batch that does not fit its tokens or the pages. The page of a request with no tokens is never used.
  void check(const char* op) const;
};

}  // namespace cpu_ops
