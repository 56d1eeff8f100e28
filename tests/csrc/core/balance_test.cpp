// Checks that plans for large sockets give every worker about the same load.
//
// The load of a task is not the planner's estimate. Each task is run on kernels that compute nothing, but count the
// arithmetic that they are asked for and the weights or tokens that they would read.
#include <algorithm>
#include <numeric>

#include "core/attention/worker.h"
#include "core/linear/worker.h"
#include "core/moe/grouped_gemm.h"
#include "core/parallel/tasks.h"
#include "harness.h"
#include "weights.h"

namespace cpu_ops::test {
namespace {

struct Work {
  Index multiply_adds = 0;
  Index reads = 0;

  Work operator+(const Work& other) const { return {multiply_adds + other.multiply_adds, reads + other.reads}; }
};

Work counted;

// Runs `task`, and returns what its kernels counted.
template <class Task>
Work work_of(const Task& task) {
  counted = {};
  task();
  return counted;
}

// The context's ISA, with its bfloat16 kernels replaced by counters.
Isa counting_isa(const Context& context) {
  Isa isa = *context.isa;
  Kernels& kernels = isa.kernels[static_cast<int>(Dtype::kBFloat16)];
  kernels.gemm.pack_a = [](Rows<const std::byte>, Index, Index, Rows<std::byte>) {};
  kernels.rowwise.apply_epilogue = [](const EpilogueBlock&) {};
  kernels.gemm.multiply = [](const Gemm& gemm) {
    counted.multiply_adds += gemm.m * gemm.panels * gemm.k;
    counted.reads += gemm.panels * gemm.k;
  };
  AttentionKernels& attention = kernels.attention[0];
  attention.pack_queries = kernels.gemm.pack_a;
  attention.write = [](const CacheWrite& write) { counted.reads += write.count; };
  attention.max_rows_in_place = 0;  // So that every tile comes to attend().
  attention.attend = [](const AttentionTile& tile) {
    for (const QueryRow& row : std::span(tile.row_info, tile.rows)) {
      counted.multiply_adds += max(0, min(row.end, tile.start + kTileTokens) - max(row.begin, tile.start));
    }
  };
  return isa;
}

// Balance must hold whether a read from memory takes as long as few multiply-adds or as many.
constexpr Index kReadPrices[] = {2, 16};

class Loads {
 public:
  Loads(Index workers, Index read_price) : loads_(workers), read_price_(read_price) {}

  void give(Index worker, const Work& work) { loads_[worker] += work.multiply_adds + read_price_ * work.reads; }
  void give_to_first_free(const Work& work) { give(std::ranges::min_element(loads_) - loads_.begin(), work); }

  // How much more than the mean the busiest worker has.
  [[nodiscard]] double excess() const {
    const Index total = std::reduce(loads_.begin(), loads_.end());
    return static_cast<double>(std::ranges::max(loads_) * std::ssize(loads_)) / static_cast<double>(total) - 1;
  }

 private:
  std::vector<Index> loads_;
  Index read_price_;
};

void check_queue(std::span<const Work> tasks, Index workers, Index label) {
  for (const Index price : kReadPrices) {
    Loads loads(workers, price);
    for (const Work& task : tasks) loads.give_to_first_free(task);
    CHECK(loads.excess() <= 0.1, workers, label, price, loads.excess());
  }
}

std::vector<Work> tasks_of(const Context& context, const LinearLayer& layer, const Tiling& tiling) {
  std::vector<std::byte> memory(bytes_of<WorkerMemory>(layer, tiling));
  Arena no_memory;
  const RowScales scales(no_memory, layer, tiling.traits, tiling.m);
  const LinearBuffers buffers;
  LinearWorker worker(context, layer, tiling, buffers, scales, memory.data());
  std::vector<Work> tasks;
  for (Index task = 0; task < tiling.tasks(); ++task)
    tasks.push_back(work_of([&] { worker.run(task, [] { return Prefetch{}; }); }));
  return tasks;
}

void check_layer(const Context& context, const WeightShape& shape, Index m) {
  const std::unique_ptr weight = weight_for_planning(context, shape);
  const LinearLayer layer = {shape, {weight.get()}};
  const Tiling tiling = choose_tiling(context, layer, m);
  const std::vector<Work> tasks = tasks_of(context, layer, tiling);
  const TaskRanges ranges(tiling.tasks(), tiling.workers);
  for (const Index price : kReadPrices) {
    Loads loads(tiling.workers, price);
    for (Index worker = 0, task = 0; worker < tiling.workers; ++worker) {
      for (; task < ranges.first_task(worker + 1); ++task) loads.give(worker, tasks[task]);
    }
    CHECK(loads.excess() <= 0.1, context.threads, context.caches.l2, shape.n, m, price, loads.excess());
  }
  // With few rows, a small layer has fewer panels than there are threads, or too little work to wake them.
  if (m >= 100 || shape.n > 4096)
    CHECK(tiling.workers >= context.threads * 9 / 10, context.threads, shape.n, m, tiling.workers);
}

TEST(layers_load_their_workers_evenly) {
  const Isa isa = counting_isa(context);
  for (const Index threads : {64, 192}) {
    for (const Index l2 : {512 << 10, 1 << 20, 2 << 20}) {
      Context socket = with_threads(context, threads);
      socket.isa = &isa;
      socket.caches = {32 << 10, l2};
      for (const auto& [n, k] : {std::pair{960, 960}, {4096, 4096}, {28672, 4096}, {128256, 4096}}) {
        for (const Index m : {1, 16, 100, 512, 2048}) {
          if (!quick() || m * n < 1 << 22) check_layer(socket, {Dtype::kBFloat16, n, k}, m);
        }
      }
    }
  }
}

TEST(a_decode_batch_reads_its_weights_once) {
  const Context socket = with_threads(context, 96);
  for (const Index n : {2048, 4096, 6144, 28672}) {
    const WeightShape shape = {Dtype::kBFloat16, n, 2048};
    const std::unique_ptr weight = weight_for_planning(socket, shape);
    CHECK(choose_tiling(socket, {shape, {weight.get()}}, 32).row_tasks == 1, n);
  }
}

TEST(attention_loads_every_worker_evenly) {
  const auto request = [](Index queries, Index length) {
    return Request{.queries = queries, .length = length, .first_position = length - queries};
  };
  std::vector<Request> ragged = {request(512, 4000), request(37, 37)};
  for (Index i = 1; i <= 62; ++i) ragged.push_back(request(1, i * i * 4099 % 8192 + 1));
  const std::vector<Request> batches[] = {{request(1, 1 << 17)}, {request(8192, 8192)}, ragged};
  const AttentionLayer layer = {
      .dtype = Dtype::kBFloat16, .heads = 32, .kv_heads = 8, .head_size = 128, .causal = true};
  const Isa isa = counting_isa(context);
  const auto no_next_block = []() -> const QueryBlock* { return nullptr; };

  for (const Index threads : {64, 192}) {
    Context socket = with_threads(context, threads);
    socket.isa = &isa;
    for (const std::vector<Request>& batch : batches) {
      if (quick() && batch[0].queries > 1) continue;
      std::vector<QueryBlock> blocks(schedule_bounds(socket, layer, {64, 8192}).blocks);
      const AttentionSchedule schedule = schedule_attention(socket, layer, batch, blocks.data());
      CHECK(schedule.workers == threads, batch[0].queries);

      std::vector<std::byte> memory(bytes_of<AttentionWorker>(socket, layer, schedule.max_rows));
      std::vector<float> states(schedule.max_rows * AttentionWorker::state_stride(layer));
      Arena arena(memory.data());
      AttentionWorker worker(arena, socket, layer, schedule.max_rows);
      const auto run = [&](const QueryBlock& block) {
        worker.load_queries(block);
        for (Index partition = block.partitions().begin; partition < block.partitions().end; ++partition) {
          worker.attend_partition(block, partition, states.data(), no_next_block);
        }
      };
      std::vector<Work> tasks;
      for (const QueryBlock& block : schedule.whole) tasks.push_back(work_of([&] { run(block); }));
      for (const QueryBlock& block : schedule.split) {
        for (Index partition = block.partitions().begin; partition < block.partitions().end; ++partition) {
          tasks.push_back(work_of([&] { run(block.within(partition)); }));
        }
      }
      check_queue(tasks, threads, batch[0].queries);
    }
  }
}

TEST(uneven_experts_load_every_worker_evenly) {
  constexpr Index kRows[] = {900, 1, 1, 40, 7, 130, 2, 16};
  constexpr Index kExperts = std::ssize(kRows);
  Index row_starts[kExperts + 1] = {};
  std::partial_sum(kRows, kRows + kExperts, row_starts + 1);
  const Isa isa = counting_isa(context);
  for (const Index threads : {2, 7, 64}) {
    Context socket = with_threads(context, threads);
    socket.isa = &isa;
    const std::unique_ptr weight = weight_for_planning(socket, {Dtype::kBFloat16, kExperts * 4096, 2048});
    const StackedLayer stack = {{{Dtype::kBFloat16, 4096, 2048}, {weight.get()}}, kExperts};
    ExpertGemm gemms[kExperts];
    const GroupedSchedule schedule = schedule_experts(socket, stack, row_starts, gemms);
    CHECK(schedule.workers == threads);
    std::vector<Work> tasks;
    for (const ExpertGemm& gemm : schedule.gemms) {
      const std::vector<Work> own = tasks_of(socket, gemm.layer, gemm.tiling);
      for (Index range = gemm.first_range(); range < gemm.end_range; ++range) {
        const auto [begin, end] = gemm.tasks_of(range);
        tasks.push_back(std::accumulate(own.begin() + begin, own.begin() + end, Work{}));
      }
    }
    check_queue(tasks, threads, 0);
  }
}

}  // namespace
}  // namespace cpu_ops::test
