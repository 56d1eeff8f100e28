// Reads a paged KV cache from its tensor.
#pragma once

#include "torch/support/argument.h"

namespace cpu_ops {

// A float8 cache does not say which dtype it is used with, so `key_or_query` does.
KvCache open_cache(const char* op, Argument& cache, const Argument& key_or_query, double k_scale, double v_scale);

}  // namespace cpu_ops
