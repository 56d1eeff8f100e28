// Parallel regions on torch's OpenMP threads, which also work in the child of a fork.
#pragma once

#include "contract/types.h"
#include "core/parallel/function_ref.h"

namespace cpu_ops {

// Implements Context::parallel_for.
void parallel_for(Index count, FunctionRef<void(Index)> work);

// Runs `function`, which may open parallel regions. Every call of a torch op that might do so must go through this.
void run_fork_safe(FunctionRef<void()> function);

// Says that the parent had ended OpenMP's threads before it forked, so that the calling thread needs no helper.
void trust_openmp();

}  // namespace cpu_ops
