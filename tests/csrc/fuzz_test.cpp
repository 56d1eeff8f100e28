// Seeded fuzzing of the core's checks and planners. Guard pages and the sanitizers catch what gets past them.
#include <algorithm>
#include <cstring>
#include <limits>

#include "buffer.h"
#include "core/attention_plan.h"
#include "core/linear_plan.h"
#include "core/paged_attention.h"
#include "harness.h"

namespace cpu_ops::test {
namespace {

Index rounds() { return quick() ? 60 : 1500; }

Index between(Index low, Index high) {
  return low + static_cast<Index>((random_value() + 1) / 2 * static_cast<double>(high - low + 1));
}

// As often small as large.
Index up_to(Index high) { return between(1, max(1, high >> between(0, 10))); }

template <class T>
T hostile() {
  using Limits = std::numeric_limits<T>;
  constexpr T kValues[] = {Limits::min(), -2, -1, 0, 1, 17, 64, 65, Limits::max() - 1, Limits::max()};
  return kValues[between(0, std::ssize(kValues) - 1)];
}

Context any_machine(Context context, Index most_threads) {
  context.caches = plausible({up_to(1 << 20), up_to(1 << 27)});
  return with_threads(context, up_to(most_threads));
}

TEST(a_spoiled_batch_is_served_or_refused_before_anything_is_written) {
  Index refused = 0;
  for (Index round = 0; round < rounds(); ++round) {
    const Dtype dtype = kAllDtypes[round % kDtypes];
    const Index size = between(1, 20);
    const Buffer memory = Buffer::random(dtype, 4 * 32 * size);
    const KvCache cache = {dtype, 4, 1, {16, size}, {memory.at(), 32 * size, 32 * size}};
    const Buffer query = Buffer::random(dtype, 6 * 2 * size);
    const Buffer out(dtype, query.size());
    std::vector<std::int32_t> numbers[] = {{0, 5, 6}, {20, 32}, {3, 1, 0, 2}};
    for (Index i = between(0, 2); i > 0; --i) {
      std::vector<std::int32_t>& victim = numbers[between(0, 2)];
      victim[between(0, std::ssize(victim) - 1)] = hostile<std::int32_t>();
    }
    const Attention call = {dtype, 2, 1, size, {}, &cache, {1, 0}, round % 2 == 0, max(0, hostile<std::int32_t>())};
    const PagedBatch batch = {6,          {query.at(), 2 * size, size}, out.at(), numbers[0],
                              numbers[1], {numbers[2].data(), 2},       2};
    if (!refusal([&] { paged_attention(any_machine(context, 4), call, batch); }).empty()) {
      ++refused;
      CHECK(out.same_as(Buffer(dtype, out.size())), round);
    }

    const std::vector<double> before = memory.values();
    const Index slots[] = {between(-1, 63), hostile<Index>()};
    const Heads<const std::byte> rows = {query.at(), size, size};
    const bool served = refusal([&] { write_kv_cache(context, cache, rows, rows, slots); }).empty();
    CHECK(served == (slots[1] >= -1 && slots[1] < 64) && (served || memory.values() == before), slots[1]);
  }
  CHECK(refused > rounds() / 10 && refused < rounds() * 9 / 10, refused);
}

TEST(a_spoiled_header_is_refused_or_stays_inside_its_weight) {
  Index refused = 0;
  for (Index round = 0; round < rounds(); ++round) {
    const WeightShape shape = {Dtype::kFloat32, between(1, 40), between(1, 70)};
    const Scheme scheme = {shape.columns, shape.depth, 32, 0, 0, static_cast<Code>(round % 3)};
    const bool quantized = round % 2 == 0;
    const Index bytes = quantized ? quantized_bytes(context, scheme) : packed_bytes(context, shape);
    const Guarded packed(bytes);
    const std::vector<std::byte> zeros(shape.columns * shape.depth * 4);
    std::memset(packed.data(), 0, bytes);
    quantized ? pack_quantized(context, scheme, {zeros.data(), zeros.data()}, packed.data())
              : pack_weight(context, shape, {zeros.data(), shape.depth, 1}, packed.data());
    packed.data()[between(36, 79)] = static_cast<std::byte>(hostile<std::int8_t>());

    refused += !refusal([&] {
                  Linear call = {.rows = 2};
                  std::tie(call.shape, call.weight) =
                      open_any_packed(context, "linear", {packed.data(), packed.data() + bytes}, shape.dtype);
                  const Buffer x = Buffer::random(call.shape.dtype, 2 * call.shape.depth);
                  const Buffer out(call.shape.dtype, 2 * call.shape.columns);
                  call.x = {x.at(), call.shape.depth};
                  call.out = {out.at(), call.shape.columns};
                  linear(context, call);
                }).empty();
  }
  CHECK(refused > rounds() / 10 && refused < rounds() * 9 / 10, refused);
}

TEST(any_linear_plan_covers_its_output_within_its_bounds) {
  const std::byte somewhere{};
  for (Index round = 0; round < rounds(); ++round) {
    Linear call = {.shape = {kAllDtypes[round % kDtypes], up_to(1 << 17), up_to(1 << 17)}, .rows = up_to(1 << 11)};
    const Weight weights[] = {{.panels = {&somewhere}},
                              {.plain = {&somewhere, call.shape.depth, 1}},
                              {.plain = {&somewhere, 1, call.shape.columns}},
                              {.quantized = QuantizedWeight{{.inputs = static_cast<Inputs>(between(0, 2))}}}};
    call.weight = weights[between(0, 3)];
    const Context machine = any_machine(context, 1024);
    const LinearPlan plan = plan_linear(machine, call);
    CHECK(plan.workers >= 1 && plan.workers <= machine.threads, round);
    CHECK(plan.slice_depth > 0 && plan.block_depth % plan.slice_depth == 0, round);
    Index area = 0;
    for (Index task = 0; task < plan.row_tasks * plan.column_tasks; ++task) {
      const Interval rows = task_rows(plan, call, task);
      const Interval columns = task_columns(plan, call, task);
      CHECK(rows.size() > 0 && rows.size() <= plan.task_rows, round);
      CHECK(columns.size() > 0 && columns.size() <= plan.task_panels * kPanel, round);
      area += rows.size() * columns.size();
    }
    CHECK(area == call.rows * call.shape.columns, round);
  }
}

TEST(any_attention_plan_has_each_row_once_with_all_that_it_sees) {
  for (Index round = 0; round < rounds(); ++round) {
    std::vector<Request> requests(between(1, 5));
    Index queries = 0;
    for (Request& request : requests) {
      request = {.queries = up_to(1 << 10) - 1, .first_position = up_to(1 << 17) - 1};
      request.length = request.first_position + request.queries;
      queries += request.queries;
    }
    const Index kv_heads = between(1, 4);
    const Attention call = {.heads = kv_heads * between(1, 9),
                            .kv_heads = kv_heads,
                            .head_size = up_to(576),
                            .requests = requests,
                            .causal = round % 2 == 0,
                            .window = round % 3 == 0 ? up_to(1 << 12) : 0};
    AttentionPlan plan = plan_attention(any_machine(context, 1024), call);
    plan.whole.insert(plan.whole.end(), plan.split.begin(), plan.split.end());
    Index rows = 0;
    for (const RowBlock& block : plan.whole) {
      const Interval seen = call.visible(*block.request, between(block.rows.begin, block.rows.end - 1) / call.group());
      CHECK(block.rows.size() <= plan.max_rows && block.tokens.begin <= seen.begin && seen.end <= block.tokens.end);
      rows += block.rows.size();
    }
    CHECK(rows == queries * call.heads, round);
  }
}

}  // namespace
}  // namespace cpu_ops::test
