// Builds the core's Context from this process's state: the active ISA, torch's threads, and memory.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include "core/context.h"
#include "torch/support/pages.h"

namespace cpu_ops {

// Throws if the ISA that the user asked for cannot run here.
Context current_context();

// A 1-D uint8 tensor of zeros, for weights and KV caches. Every step streams through those, so they go on huge pages,
// which avoid most TLB misses. With several NUMA nodes the pages are small instead: Linux puts a page on the node that
// first writes to it, and a huge one would hold KV heads that belong to different nodes.
torch::stable::Tensor allocate_streamed(Index bytes);

// A 1-D uint8 tensor of the first `bytes` of `memory`, which it then owns.
torch::stable::Tensor tensor_of(Pages memory, Index bytes);

}  // namespace cpu_ops
