// Prepares and runs attention over a list of requests.
#pragma once

#include "core/attention/schedule.h"

namespace cpu_ops {

// A layer, prepared for any batch within some limits. It is immutable.
//
// The best schedule depends on the lengths of the contexts, which change at every step. So the plan only sizes the
// memory for any schedule, and for running it.
class AttentionPlan {
 public:
  AttentionPlan(const Context& context, const AttentionLayer& layer, const BatchLimits& limits);

  [[nodiscard]] Index schedule_bytes() const;
  [[nodiscard]] Index workspace_bytes() const { return workspace_bytes_; }

  // Refuses a batch beyond the limits, and otherwise trusts the requests. The result points to them, and into `memory`.
  [[nodiscard]] AttentionSchedule schedule(std::span<const Request> requests, std::byte* memory) const;

  // Allocates nothing.
  void run(const AttentionSchedule& schedule, std::byte* workspace) const;

 private:
  Context context_;
  AttentionLayer layer_;
  BatchLimits limits_;
  ScheduleBounds bounds_;
  Index workspace_bytes_;
};

// Prepares and runs, in the context's workspace.
void attention(const Context& context, const AttentionLayer& layer, std::span<const Request> requests);

}  // namespace cpu_ops
