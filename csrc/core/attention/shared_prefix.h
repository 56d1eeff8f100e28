// Finds requests whose contexts begin with the same cache blocks, as those of a common system prompt do.
//
// Decode has few rows for each key, so it waits for memory. If the rows of such requests are stacked, their prefix is
// read once for all of them. A prefix is shared only in whole partitions, and a row's partitions are merged in the same
// order either way, so no bit of the result changes.
#pragma once

#include <span>

#include "core/attention/layer.h"

namespace cpu_ops {

// Reorders the requests of a paged batch, so that those with a common prefix are neighbours.
void order_by_prefix(const AttentionLayer& layer, std::span<Request> requests);

// Neighbouring requests that have the same number of queries, all of which attend to the same first `tokens`.
struct SharedPrefix {
  Index requests = 1;
  Index tokens = 0;
};

// The best stack that starts with requests[0], and has at most `max_rows` for each KV head. If it has only that
// request, there is nothing to share.
SharedPrefix find_shared_prefix(const AttentionLayer& layer, std::span<const Request> requests, Index max_rows);

}  // namespace cpu_ops
