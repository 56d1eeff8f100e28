// Moves a packed weight to the NUMA nodes that will read it.
#include "core/weights/placement.h"

#include <torch/csrc/stable/library.h>

#include <cstring>

#include "core/parallel/workers.h"
#include "torch/support/argument.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

// Returns a copy of the weight. Linux puts a page on the node of the thread that first writes to it, so each node's
// threads copy its ranges. Unlike mbind(), that needs no privilege in a container.
Tensor spread_over_nodes(Tensor weight_tensor, Index parts) {
  constexpr const char* kOp = "spread_over_nodes";
  const Context context = current_context();
  Argument packed(kOp, "weight", std::move(weight_tensor));
  const std::span bytes = packed.packed_bytes();
  const std::unique_ptr weight = open_weight(context, kOp, bytes, Dtype::kFloat32);
  if (const Index n = weight->shape().n; parts < 1 || parts > n) {
    refuse(kOp, "parts is ", parts, ", but must be from 1 to the weight's ", n, " rows");
  }
  const std::vector<Interval> ranges = ranges_by_node(*weight, bytes, parts, context.nodes);

  // A huge page in which a range ends would go to one node as a whole, or be filled only in part.
  Pages copy = map_huge_pages(std::ssize(bytes));
  const Index page = huge_page_bytes();
  for (const Interval& range : ranges) {
    if (range.end % page != 0) keep_pages_small(copy.get() + round_down(range.end, page), page);
  }

  const Index threads_per_node = context.threads / context.nodes;
  context.parallel_for(context.threads, [&](Index thread) {
    const Index place = thread % threads_per_node;
    for (Index i = node_of(thread, context.threads, context.nodes); i < std::ssize(ranges); i += context.nodes) {
      const Index begin = ranges[i].begin + ranges[i].size() * place / threads_per_node;
      const Index end = ranges[i].begin + ranges[i].size() * (place + 1) / threads_per_node;
      std::memcpy(copy.get() + begin, bytes.data() + begin, end - begin);
    }
  });
  return tensor_of(std::move(copy), std::ssize(bytes));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) { m.def("_spread_over_nodes(Tensor weight, int parts) -> Tensor"); }

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) {
  m.impl("_spread_over_nodes", TORCH_BOX(&spread_over_nodes));
}

}  // namespace cpu_ops
