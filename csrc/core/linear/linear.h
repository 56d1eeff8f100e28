// Prepares and runs a linear layer.
#pragma once

#include "core/linear/tiling.h"

namespace cpu_ops {

// A layer, prepared for `m` rows. It is immutable, so several threads may run it at once, each with its own workspace.
class LinearPlan {
 public:
  // Refuses a layer whose weights do not fit together. The layer's memory must outlive the plan.
  LinearPlan(const Context& context, const LinearLayer& layer, Index m);

  [[nodiscard]] Index workspace_bytes() const { return workspace_bytes_; }

  // Allocates nothing. `workspace` starts on a cache line, and need not be initialised.
  void run(const LinearBuffers& buffers, std::byte* workspace) const;

  // The first slice of the weight that `thread` will multiply, if it has a worker.
  [[nodiscard]] Prefetch first_read(Index thread) const;

 private:
  struct Workspace;

  Context context_;
  LinearLayer layer_;
  Tiling tiling_;  // It has no tasks if the output is empty.
  Index worker_bytes_ = 0;
  Index shared_a_bytes_ = 0;  // For each node, or 0 if each worker packs A for itself.
  Index workspace_bytes_ = 0;
};

// Prepares and runs, in the context's workspace.
void linear(const Context& context, const LinearLayer& layer, Index m, const LinearBuffers& buffers);

}  // namespace cpu_ops
