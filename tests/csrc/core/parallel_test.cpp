// How work reaches threads: teams, recorded steps, and NUMA nodes.
#include <algorithm>
#include <numeric>

#include "core/linear/linear.h"
#include "core/parallel/tasks.h"
#include "core/step/step.h"
#include "core/weights/placement.h"
#include "harness.h"
#include "weights.h"

namespace cpu_ops::test {
namespace {

Index regions = 0;
decltype(Context::parallel_for) uncounted_parallel_for = nullptr;

// A context that counts its parallel regions in `regions`, from zero.
Context counting_regions(Context context) {
  regions = 0;
  uncounted_parallel_for = context.parallel_for;
  context.parallel_for = [](Index count, FunctionRef<void(Index)> work) {
    ++regions;
    uncounted_parallel_for(count, work);
  };
  return context;
}

Context on_nodes(Context context, Index nodes, Index threads) {
  context.nodes = nodes;
  return with_threads(context, threads);
}

// Each operation reads what other workers wrote in the one before, so a missing barrier is a race and a wrong sum.
TEST(a_team_runs_many_operations_in_one_region) {
  constexpr Index kTasks = 37;
  constexpr Index kOperations = 40;
  for (const Context& base : {context, without_threads(context)}) {
    Context threaded = counting_regions(with_threads(base, 7));
    threaded.threads_per_l3 = 3;  // Two whole branches, and a part of one.
    std::vector<Index> values(kTasks, 0);
    Team::lead(threaded, [&] {
      for (Index operation = 0; operation < kOperations; ++operation) {
        const std::vector<Index> before = values;
        const auto add_one = [&](Index task, Index) { values[task] += before[kTasks - 1 - task] - operation + 1; };
        const Index workers = between(1, threaded.threads);
        operation % 2 ? run_ranged(threaded, kTasks, workers, add_one) : run_queued(threaded, kTasks, workers, add_one);
      }
    });
    CHECK(std::ranges::count(values, kOperations) == kTasks);
    CHECK(regions == 1 && Team::current() == nullptr, regions);
  }
}

TEST(a_thread_that_has_done_its_work_asks_what_the_next_call_reads) {
  const Context threaded = with_threads(context, 2);
  const std::vector<std::byte> weights(1 << 12);
  std::atomic<Index> asked[2] = {};
  Step step;
  for (std::atomic<Index>& count : asked) {
    step.add_call({.name = "call",
                   .run = [&] { run_workers(threaded, 2, [](Index) {}); },
                   .first_read = [&](Index) { return ++count, Prefetch{weights.data(), std::ssize(weights)}; }});
  }
  step.run(threaded, {0, 2}, [](const Step::Call& call) { call.run(); });
  CHECK(asked[0] == 0 && asked[1] == 2, asked[0], asked[1]);
}

TEST(a_team_passes_its_leaders_exception_on) {
  const auto lead = [&] { Team::lead(with_threads(context, 3), [] { throw std::invalid_argument("refused"); }); };
  CHECK(refusal(lead) == "refused");
  CHECK(Team::current() == nullptr);
}

TEST(a_step_leaves_its_region_only_for_calls_that_open_their_own) {
  const Context threaded = counting_regions(with_threads(context, 3));
  std::string trace;
  Step step;
  for (const bool opens_own_region : {false, false, true, false}) {
    step.add_call({"call", [&] { trace += Team::current() ? 'T' : '-'; }, opens_own_region});
  }
  const auto invoke = [](const Step::Call& call) { call.run(); };
  step.run(threaded, {0, step.calls()}, invoke);
  CHECK(trace == "TT-T" && regions == 2, trace, regions);
  step.run(threaded, {1, 3}, invoke);
  CHECK(trace == "TT-TT-", trace);
}

TEST(a_queue_gives_a_node_its_own_tasks_first_and_every_task_once) {
  const auto home_of = [](Index task) { return task % 3; };
  TaskQueues queues(7, 3, home_of);
  std::vector<Index> claimed = {queues.claim(0)};
  while (claimed.back() < 7) claimed.push_back(queues.claim(1));
  CHECK((claimed == std::vector<Index>{0, 1, 4, 2, 5, 3, 6, 7}));
}

TEST(a_worker_steals_only_on_its_node) {
  TaskRanges ranges(40, 8, 2);
  std::vector<Index> taken;
  ranges.drain(3, [&](Index task) { taken.push_back(task); });
  std::ranges::sort(taken);
  std::vector<Index> first_node(20);
  std::iota(first_node.begin(), first_node.end(), 0);
  CHECK(taken == first_node, taken.size());
}

TEST(nodes_change_no_bit_of_a_linear_layer) {
  const WeightShape shape = {Dtype::kBFloat16, 400, 150};
  const Buffer values = Buffer::random(shape.dtype, shape.n * shape.k);
  const StoredWeight weight = StoredWeight::packed(context, shape, {values.at(), shape.k, 1});
  const Buffer x = Buffer::random(shape.dtype, 40 * shape.k);
  const auto run = [&](const Context& on) {
    Buffer out(shape.dtype, 40 * shape.n);
    linear(on, {shape, {weight.get()}}, 40, {.x = {x.at(), shape.k}, .out = {out.at(), shape.n}});
    return out;
  };
  const Buffer expected = run(context);
  for (const Index nodes : {2, 3, 4}) CHECK(run(on_nodes(context, nodes, 12)).same_as(expected), nodes);
}

TEST(each_node_holds_the_same_columns_of_every_part_of_a_weight) {
  constexpr Index kParts = 2;
  constexpr Index kNodes = 4;
  const WeightShape shape = {Dtype::kBFloat16, kParts * kNodes * 4 * kPanel, 512};
  const Buffer values = compressible_values(shape.n * shape.k);
  const Matrix matrix = {values.at(), shape.k, 1};
  for (const StoredWeight& weight :
       {StoredWeight::packed(context, shape, matrix), *StoredWeight::compressed(context, shape, matrix)}) {
    const std::vector<Interval> ranges = ranges_by_node(*weight.get(), weight.bytes(), kParts, kNodes);
    CHECK(ranges.front().begin == 0 && ranges.back().end == std::ssize(weight.bytes()));
    for (Index panel = 0; panel < shape.panels(); ++panel) {
      const Index offset = weight.get()->memory_of({{panel, panel + 1}, {0, shape.k}}).data - weight.bytes().data();
      CHECK(ranges[panel / 4].begin <= offset && offset < ranges[panel / 4].end, panel, offset);
    }
  }
}

}  // namespace
}  // namespace cpu_ops::test
