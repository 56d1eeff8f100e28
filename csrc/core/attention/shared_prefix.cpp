#include "core/attention/shared_prefix.h"

#include <algorithm>

#include "core/attention/schedule.h"

namespace cpu_ops {
namespace {

// The whole partitions, from the first on, to which every query of a request attends. A sliding window has none.
Index shareable_tokens(const AttentionLayer& layer, const Request& request) {
  if (!layer.cache || layer.window > 0 || request.queries == 0) return 0;
  return round_down(layer.visible(request, 0).end, kPartitionTokens);
}

// The entries of the request's block table that hold those tokens.
std::span<const std::int32_t> shareable_blocks(const AttentionLayer& layer, const Request& request) {
  return {request.blocks, request.blocks + ceil_div(shareable_tokens(layer, request), layer.cache->shape.size)};
}

Index common_tokens(const AttentionLayer& layer, const Request& a, const Request& b) {
  const Index most = min(shareable_tokens(layer, a), shareable_tokens(layer, b));
  if (most == 0 || a.queries != b.queries) return 0;
  const std::span blocks = shareable_blocks(layer, a);
  const Index same = std::ranges::mismatch(blocks, shareable_blocks(layer, b)).in1 - blocks.begin();
  return min(most, round_down(same * layer.cache->shape.size, kPartitionTokens));
}

}  // namespace

void order_by_prefix(const AttentionLayer& layer, std::span<Request> requests) {
  const auto others =
      std::ranges::partition(requests, [&](const Request& request) { return shareable_tokens(layer, request) > 0; });
  std::sort(requests.begin(), others.begin(), [&](const Request& a, const Request& b) {
    if (a.queries != b.queries) return a.queries < b.queries;
    return std::ranges::lexicographical_compare(shareable_blocks(layer, a), shareable_blocks(layer, b));
  });
}

SharedPrefix find_shared_prefix(const AttentionLayer& layer, std::span<const Request> requests, Index max_rows) {
  const Index rows_each = requests[0].queries * layer.gqa_ratio();
  const auto tokens_saved = [](SharedPrefix prefix) { return (prefix.requests - 1) * prefix.tokens; };
  SharedPrefix best;
  while (best.requests < std::ssize(requests) && (best.requests + 1) * rows_each <= max_rows) {
    // One more request may shorten the prefix of all. It joins only if fewer tokens are then read.
    const Index common = common_tokens(layer, requests[0], requests[best.requests]);
    const SharedPrefix larger = {best.requests + 1, best.requests == 1 ? common : min(best.tokens, common)};
    if (tokens_saved(larger) <= tokens_saved(best)) break;
    best = larger;
  }
  return best;
}

}  // namespace cpu_ops
