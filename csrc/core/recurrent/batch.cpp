#include "core/recurrent/batch.h"

#include <algorithm>
#include <numeric>

#include "core/query_starts.h"

namespace cpu_ops {

void RequestRows::check_rows(const char* op) const {
  check_query_starts(op, query_start_loc, "the batch", tokens);
  for (Index i = 0; i < std::ssize(drafts); ++i) {
    if (drafts[i] < 0 || drafts[i] > tokens_of(i).size()) {
      refuse(op, "drafts[", i, "] is ", drafts[i], ", but the request has ", tokens_of(i).size(), " tokens");
    }
  }
}

void RequestRows::clear_padding(std::byte* out, Index token_bytes) const {
  std::fill(out + query_start_loc.back() * token_bytes, out + tokens * token_bytes, std::byte{0});
}

void RequestRows::save_drafts(Rows<const std::byte> x, Rows<std::byte> saved, Index row_bytes, Index capacity) const {
  constexpr const char* kOp = "save_drafts";
  check_rows(kOp);
  const Index count = std::accumulate(drafts.begin(), drafts.end(), Index{0});
  if (count > capacity) refuse(kOp, "there are ", count, " drafts, but saved has ", capacity, " rows");
  for (Index request = 0, row = 0; request < requests(); ++request) {
    for (Index token = drafts_of(request).begin; token < drafts_of(request).end; ++token, ++row) {
      std::copy_n(x.data + token * x.stride, row_bytes, saved.data + row * saved.stride);
    }
  }
}

void RecurrentBatch::check(const char* op) const {
  check_rows(op);
  for (Index i = 0; i < requests(); ++i) {
    const Index count = tokens_of(i).size();
    if (seq_lens[i] < count)
      refuse(op, "seq_lens[", i, "] is ", seq_lens[i], ", but the request has ", count, " tokens");
    if (count > 0 && (pages[i] < 0 || pages[i] >= page_count)) {
      refuse(op, "pages[", i, "] is ", pages[i], ", but state has ", page_count, " pages");
    }
  }
}

}  // namespace cpu_ops
