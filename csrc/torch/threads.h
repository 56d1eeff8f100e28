// Parallel regions on torch's threads.
#pragma once

#include <functional>

#include "contract/types.h"

namespace cpu_ops {

// As Context::parallel_for. It also works in the child of a fork.
void parallel_for(Index count, const std::function<void(Index)>& work);

}  // namespace cpu_ops
