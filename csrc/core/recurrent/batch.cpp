#include "core/recurrent/batch.h"

#include <algorithm>

#include "core/query_starts.h"

namespace cpu_ops {

void RecurrentBatch::check(const char* op) const {
  check_query_starts(op, query_start_loc, "the batch", tokens);
  for (Index i = 0; i < requests(); ++i) {
    const Index count = tokens_of(i).size();
    if (seq_lens[i] < count)
      refuse(op, "seq_lens[", i, "] is ", seq_lens[i], ", but the request has ", count, " tokens");
    if (count > 0 && (pages[i] < 0 || pages[i] >= page_count)) {
      refuse(op, "pages[", i, "] is ", pages[i], ", but state has ", page_count, " pages");
    }
  }
}

void RecurrentBatch::clear_padding(std::byte* out, Index token_bytes) const {
  std::fill(out + query_start_loc.back() * token_bytes, out + tokens * token_bytes, std::byte{0});
}

}  // namespace cpu_ops
