// Parallel regions on torch's OpenMP threads, which also work in the child of a fork.
#pragma once

#include "contract/types.h"
#include "core/parallel/function_ref.h"

namespace cpu_ops {

// Implements Context::parallel_for.
void parallel_for(Index count, FunctionRef<void(Index)> work);

// Runs `function`, which may open parallel regions. Every call of a torch op that might do so must go through this.
void run_fork_safe(FunctionRef<void()> function);

}  // namespace cpu_ops
