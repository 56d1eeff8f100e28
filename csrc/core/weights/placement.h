// Which NUMA node should hold which bytes of a packed weight.
//
// A GEMM gives the first nth of its output columns to the workers of node 0, the next to node 1, and so on. A weight
// may be several equal parts that are each divided so: the gate and up halves of an MLP, or the experts of an MoE.
#pragma once

#include <vector>

#include "core/weights/weight.h"

namespace cpu_ops {

// Cuts `bytes`, from which `weight` was opened, into parts * nodes consecutive ranges. Range i belongs on node
// i % nodes. The first also has the header, and the last whatever follows the panels.
std::vector<Interval> ranges_by_node(const Weight& weight, std::span<const std::byte> bytes, Index parts, Index nodes);

}  // namespace cpu_ops
