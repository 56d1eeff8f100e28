// The process's side of a Context: the active ISA, torch's threads, and memory.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include "core/context.h"

namespace cpu_ops {

// Throws if the ISA that the user asked for cannot run here.
Context current_context();

// A 1-D uint8 tensor of zeros on huge pages, for data that is read from end to end on every step.
torch::stable::Tensor allocate_streamed(Index bytes);

}  // namespace cpu_ops
