// Plans for large sockets, played through with the planner's own costs.
#include <algorithm>
#include <numeric>

#include "core/attention_plan.h"
#include "core/linear_plan.h"
#include "harness.h"

namespace cpu_ops::test {
namespace {

const std::byte kSomewhere{};

class Loads {
 public:
  explicit Loads(Index workers) : loads_(workers) {}

  void give(Index worker, Index cost) { loads_[worker] += cost; }
  void queue(Index cost) { *std::ranges::min_element(loads_) += cost; }

  // How much more than the mean the busiest worker has.
  [[nodiscard]] double excess() const {
    const Index total = std::reduce(loads_.begin(), loads_.end());
    return static_cast<double>(std::ranges::max(loads_) * std::ssize(loads_)) / static_cast<double>(total) - 1;
  }

 private:
  std::vector<Index> loads_;
};

Linear layer(Index rows, Index columns, Index depth) {
  return {.shape = {Dtype::kBFloat16, columns, depth}, .rows = rows, .weight = {.panels = {&kSomewhere}}};
}

Request request(Index queries, Index length) {
  return {.queries = queries, .length = length, .first_position = length - queries};
}

void check_balance(const Context& context, const Linear& call) {
  const LinearPlan plan = plan_linear(context, call);
  Loads loads(plan.workers);
  for (Index worker = 0, task = 0; worker < plan.workers; ++worker) {
    for (; task < Ranges::first(plan.tasks(), plan.workers, worker + 1); ++task) {
      loads.give(worker, task_rows(plan, call, task).size() * task_columns(plan, call, task).size());
    }
  }
  const Index columns = call.shape.columns;
  CHECK(loads.excess() <= 0.1, context.threads, context.caches.l2, columns, call.rows, loads.excess());
  // With few rows, a small layer has fewer panels than there are threads, or too little work to wake them.
  if (call.rows >= 100 || columns > 4096)
    CHECK(plan.workers >= context.threads * 9 / 10, context.threads, columns, call.rows, plan.workers);
}

TEST(layers_load_their_workers_evenly) {
  for (const Index threads : {64, 192}) {
    for (const Index l2 : {512 << 10, 1 << 20, 2 << 20}) {
      Context socket = with_threads(context, threads);
      socket.caches = {32 << 10, l2};
      for (const auto& [columns, depth] : {std::pair{960, 960}, {4096, 4096}, {28672, 4096}, {128256, 4096}}) {
        for (const Index rows : {1, 16, 100, 512, 2048}) check_balance(socket, layer(rows, columns, depth));
      }
    }
  }
}

TEST(attention_loads_every_worker_evenly) {
  std::vector<Request> ragged = {request(512, 4000), request(37, 37)};
  for (Index i = 1; i <= 62; ++i) ragged.push_back(request(1, i * i * 4099 % 8192 + 1));
  const std::vector<Request> batches[] = {{request(1, 1 << 17)}, {request(8192, 8192)}, ragged};
  for (const Index threads : {64, 192}) {
    for (const std::vector<Request>& batch : batches) {
      const Attention call = {.heads = 32, .kv_heads = 8, .head_size = 128, .requests = batch, .causal = true};
      const AttentionPlan plan = plan_attention(with_threads(context, threads), call);
      Loads loads(threads);
      for (const RowBlock& block : plan.whole) loads.queue(block.cost());
      for (const RowBlock& block : plan.split) {
        for (Index span = block.spans().begin; span < block.spans().end; ++span) loads.queue(block.part(span).cost());
      }
      CHECK(plan.workers == threads && loads.excess() <= 0.1, threads, batch[0].queries, loads.excess());
    }
  }
}

TEST(uneven_experts_load_every_worker_evenly) {
  std::vector<Linear> calls;
  for (const Index rows : {900, 1, 1, 40, 7, 130, 2, 16}) calls.push_back(layer(rows, 4096, 2048));
  for (const Index threads : {2, 7, 64}) {
    const GroupPlan plan = plan_group(with_threads(context, threads), calls);
    Loads loads(threads);
    for (const GroupTask& task : plan.tasks) loads.queue(task.cost);
    CHECK(plan.workers == threads && loads.excess() <= 0.1, threads, loads.excess());
  }
}

}  // namespace
}  // namespace cpu_ops::test
