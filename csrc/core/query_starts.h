// Checks query_start_loc, which says where each request's tokens start among those of a batch.
#pragma once

#include <span>

#include "core/error.h"

namespace cpu_ops {

// `source` names the argument that has `tokens` tokens.
inline void check_query_starts(const char* op, std::span<const std::int32_t> starts, const char* source, Index tokens) {
  if (starts[0] != 0) refuse(op, "query_start_loc[0] is ", starts[0], ", but must be 0");
  for (Index i = 1; i < std::ssize(starts); ++i) {
    if (starts[i] < starts[i - 1]) {
      refuse(op, "query_start_loc[", i, "] is ", starts[i], ", but must not be below the ", starts[i - 1],
             " before it");
    }
    if (starts[i] > tokens) {
      refuse(op, "query_start_loc[", i, "] is ", starts[i], ", but ", source, " has ", tokens, " tokens");
    }
  }
}

}  // namespace cpu_ops
