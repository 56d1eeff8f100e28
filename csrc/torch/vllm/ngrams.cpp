// The search behind n-gram drafts: where did a request's last few tokens stand before?
#include <torch/csrc/stable/library.h>

#include <array>
#include <span>

#include "torch/vllm/checked_array.h"

namespace cpu_ops {
namespace {

struct Match {
  Index length = 0;
  Index follows_at = 0;  // The position after it.
};

// The longest earlier run that equals the end of `tokens`, counting up to `longest`. Of equal ones it takes the latest.
Match find_match(std::span<const std::int32_t> tokens, Index longest) {
  const Index last = std::ssize(tokens) - 1;
  Match best;
  for (Index at = last - 1; at >= 0 && best.length < longest; --at) {
    Index length = 0;
    while (length < longest && length <= at && tokens[at - length] == tokens[last - length]) ++length;
    if (length > best.length) best = {length, at + 1};
  }
  return best;
}

// Each row of `ends` names a row of `all_token_ids`, and how many tokens that has. Returns a Match for each, as [n, 2].
Tensor find_ngrams(const Tensor& all_token_ids, const Tensor& ends, Index longest) {
  const Int32s history(__func__, "all_token_ids", all_token_ids);
  const Int64s requests(__func__, "ends", ends);
  Tensor result = allocate(std::array{requests.rows(), Index{2}}, ScalarType::Long);
  const Int64s matches(__func__, "the result", result);
  for (Index i = 0; i < requests.rows(); ++i) {
    const Match match = find_match(history.start_of_row(requests(i, 0), requests(i, 1)), longest);
    matches(i, 0) = match.length;
    matches(i, 1) = match.follows_at;
  }
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def("_find_ngrams(Tensor all_token_ids, Tensor ends, SymInt longest) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CPU, m) { m.impl("_find_ngrams", TORCH_BOX(&find_ngrams)); }

}  // namespace cpu_ops
