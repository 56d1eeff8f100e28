// A prepared call of attention over a paged cache.
//
// In a recorded step, all layers of one shape get the same batch. So that is checked and scheduled once, before the
// step's first call, and not in each layer while the other threads wait.
#pragma once

#include <tuple>
#include <vector>

#include "torch/ops/paged_batch.h"
#include "torch/support/recording.h"

namespace cpu_ops {

struct StepSchedule {
  StepSchedule(const PagedAttentionPlan& first_plan, const PagedBatch& first_batch)
      : plan(first_plan), batch(first_batch), memory(plan.schedule_bytes()) {}

  [[nodiscard]] bool serves(const PagedAttentionPlan& other_plan, const PagedBatch& other_batch) const {
    const auto key = [](const PagedBatch& x) {
      return std::tuple(x.query_start_loc.data(), x.seq_lens.data(), x.block_table.data, x.block_table.stride,
                        x.table_width);
    };
    return plan.schedules_like(other_plan) && key(batch) == key(other_batch);
  }

  void update() { latest = plan.schedule(batch, memory.data()); }

  PagedAttentionPlan plan;
  PagedBatch batch;
  std::vector<std::byte> memory;
  PagedSchedule latest;
};

class PagedCall {
 public:
  PagedCall(const Context& context, const AttentionLayer& layer, const PagedBatchArguments& step,
            const PagedBatch& batch)
      : context_(context), plan_(context, layer, {step.lengths.size(0), batch.tokens}), batch_(batch) {
    if (are_recorded_inputs({&step.lengths, &step.starts, &step.table})) share_schedule(*active_recording);
  }

  // Calls before_attending() once the batch is known to be good.
  template <class Call>
  void run(const Call& before_attending) const {
    std::byte* const workspace = context_.workspace(plan_.workspace_bytes());
    const PagedSchedule schedule = shared_ ? shared_->latest : plan_.schedule(batch_, workspace);
    before_attending();
    plan_.run(batch_, schedule, workspace);
  }

 private:
  void share_schedule(Recording& recording) {
    const auto found =
        std::ranges::find_if(recording.schedules, [&](const auto& x) { return x->serves(plan_, batch_); });
    if (found != recording.schedules.end()) {
      shared_ = *found;
      return;
    }
    shared_ = std::make_shared<StepSchedule>(plan_, batch_);
    shared_->update();
    recording.schedules.push_back(shared_);
    recording.step.add_check([schedule = shared_] { schedule->update(); });
  }

  Context context_;
  PagedAttentionPlan plan_;
  PagedBatch batch_;
  std::shared_ptr<StepSchedule> shared_;  // Null outside a recording, or if the step itself computes its batch.
};

}  // namespace cpu_ops
