// Runs a schedule, whose terms schedule.h explains: query blocks, which are whole or split; partitions of their
// context; and the softmax states that those produce.
#include "core/attention/attention.h"

#include <utility>

#include "core/attention/worker.h"
#include "core/parallel/tasks.h"

namespace cpu_ops {
namespace {

// The partitions of split blocks run in rounds of this many for each worker, and their states are merged after each
// round. That bounds the workspace, however long a context is.
constexpr Index kPartitionsPerWorker = 32;

// One partition of a split block.
struct PartitionTask {
  Index block = 0;  // An index into AttentionSchedule::split.
  Index partition = 0;
  QueryBlock part;
  Index first_row = 0;  // Of the part, among the rows of the block.
  bool is_first = false;
  bool is_last = false;
};

// The memory in which a schedule runs.
struct ScheduleMemory {
  ScheduleMemory(Arena& arena, const Context& context, const AttentionLayer& layer, Index workers, Index max_rows,
                 Index split_blocks)
      : worker_bytes(bytes_of<AttentionWorker>(context, layer, max_rows)),
        block_floats(max_rows * AttentionWorker::state_stride(layer)),
        round_size(split_blocks > 0 ? workers * kPartitionsPerWorker : 0),
        worker_memory(arena.take<std::byte>(workers * worker_bytes)),
        round(arena.take<PartitionTask>(round_size)),
        totals(arena.take<float>(split_blocks * block_floats)),
        partials(arena.take<float>(round_size * block_floats)) {}

  Index worker_bytes;
  Index block_floats;  // The states of one block.
  Index round_size;
  std::byte* worker_memory;
  PartitionTask* round;
  float* totals;    // The merged states of each split block.
  float* partials;  // The states of each partition in the round.
};

class ScheduleRunner {
 public:
  ScheduleRunner(Arena& arena, const Context& context, const AttentionLayer& layer, const AttentionSchedule& schedule)
      : context_(context),
        layer_(layer),
        schedule_(schedule),
        memory_(arena, context, layer, schedule.workers, schedule.max_rows, std::ssize(schedule.split)) {}

  // All whole blocks run in the first round.
  void run() const {
    std::span<const QueryBlock> whole = schedule_.whole;
    Index count = 0;
    for (Index b = 0; b < std::ssize(schedule_.split); ++b) {
      for_each_partition(b, [&](const PartitionTask& task) {
        memory_.round[count++] = task;
        if (count < memory_.round_size) return;
        run_round(std::exchange(whole, {}), {memory_.round, memory_.round + count});
        count = 0;
      });
    }
    run_round(whole, {memory_.round, memory_.round + count});
  }

 private:
  // Calls use(task) for each partition of split block `b`, in the order in which they are merged.
  template <class Use>
  void for_each_partition(Index b, const Use& use) const {
    const QueryBlock& block = schedule_.split[b];
    const Index count = block.partitions_of_all_pieces();
    for (Index i = 0, done = 0; i < block.pieces(); ++i) {
      const QueryBlock piece = block.piece(i);
      for (Index partition = piece.partitions().begin; partition < piece.partitions().end; ++partition, ++done) {
        use({b, partition, piece.within(partition), block.first_row_of(i), done == 0, done == count - 1});
      }
    }
  }

  [[nodiscard]] AttentionWorker make_worker(Index index) const {
    Arena arena(memory_.worker_memory + index * memory_.worker_bytes);
    return {arena, context_, layer_, schedule_.max_rows};
  }

  [[nodiscard]] float* partial_states(Index slot) const { return memory_.partials + slot * memory_.block_floats; }

  // Whole blocks go first. Partitions are short, so they fill the gaps at the end.
  void run_round(std::span<const QueryBlock> whole, std::span<const PartitionTask> partitions) const {
    const Index tasks = std::ssize(whole) + std::ssize(partitions);
    const auto block_of = [&](Index task) -> const QueryBlock& {
      return task < std::ssize(whole) ? whole[task] : partitions[task - std::ssize(whole)].part;
    };
    const auto home_of = [&](Index task) { return node_of(block_of(task).kv_head, layer_.kv_heads, context_.nodes); };
    run_with_queue(context_, tasks, schedule_.workers, home_of, [&](QueueReader& queue, Index index) {
      // The worker calls this near the end of a task, to prefetch the next one's keys and values.
      const auto next_block = [&] { return queue.peek() < tasks ? &block_of(queue.peek()) : nullptr; };
      AttentionWorker worker = make_worker(index);
      for (Index task = queue.pop(); task < tasks; task = queue.pop()) {
        if (const Index slot = task - std::ssize(whole); slot < 0) {
          worker.run_whole(whole[task], next_block);
        } else {
          worker.load_queries(partitions[slot].part);
          worker.attend_partition(partitions[slot].part, partitions[slot].partition, partial_states(slot), next_block);
        }
      }
    });
    if (partitions.empty()) return;
    const Index first = partitions.front().block;
    run_queued(context_, partitions.back().block - first + 1, schedule_.workers,
               [&](Index task, Index index) { merge_partitions(make_worker(index), first + task, partitions); });
  }

  // Merges this round's partitions of split block `b` into its total, and stores the result after its last partition.
  void merge_partitions(const AttentionWorker& worker, Index b, std::span<const PartitionTask> partitions) const {
    const QueryBlock& block = schedule_.split[b];
    float* const total = memory_.totals + b * memory_.block_floats;
    for (Index slot = 0; slot < std::ssize(partitions); ++slot) {
      const PartitionTask& task = partitions[slot];
      if (task.block != b) continue;
      if (task.is_first) worker.clear(block, total);
      worker.merge(task.part, total + task.first_row * AttentionWorker::state_stride(layer_), partial_states(slot));
      if (task.is_last) worker.store(block, total);
    }
  }

  const Context& context_;
  const AttentionLayer& layer_;
  const AttentionSchedule& schedule_;
  ScheduleMemory memory_;
};

BatchLimits size_of(std::span<const Request> requests) {
  BatchLimits size = {.requests = std::ssize(requests)};
  for (const Request& request : requests) size.queries += request.queries;
  return size;
}

}  // namespace

AttentionPlan::AttentionPlan(const Context& context, const AttentionLayer& layer, const BatchLimits& limits)
    : context_(context),
      layer_(layer),
      limits_(limits),
      bounds_(schedule_bounds(context, layer, limits)),
      workspace_bytes_(bytes_of<ScheduleMemory>(context, layer, context.threads, bounds_.rows, bounds_.split_blocks)) {}

Index AttentionPlan::schedule_bytes() const {
  Arena arena;  // With no memory, it only measures.
  arena.take<QueryBlock>(bounds_.blocks);
  return arena.used();
}

AttentionSchedule AttentionPlan::schedule(std::span<const Request> requests, std::byte* memory) const {
  check_limits("attention", size_of(requests), limits_);
  return schedule_attention(context_, layer_, requests, Arena(memory).take<QueryBlock>(bounds_.blocks));
}

void AttentionPlan::run(const AttentionSchedule& schedule, std::byte* workspace) const {
  Arena arena(workspace);
  ScheduleRunner(arena, context_, layer_, schedule).run();
}

void attention(const Context& context, const AttentionLayer& layer, std::span<const Request> requests) {
  const AttentionPlan plan(context, layer, size_of(requests));
  std::byte* const memory = context.workspace(plan.schedule_bytes() + plan.workspace_bytes());
  plan.run(plan.schedule(requests, memory), memory + plan.schedule_bytes());
}

}  // namespace cpu_ops
