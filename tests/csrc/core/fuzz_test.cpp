// Seeded fuzzing of the core's checks and planners. Guard pages and the sanitizers catch what gets past them.
#include <algorithm>
#include <limits>

#include "buffer.h"
#include "core/attention/paged.h"
#include "core/linear/linear.h"
#include "core/linear/worker.h"
#include "core/weights/plain.h"
#include "harness.h"
#include "weights.h"

namespace cpu_ops::test {
namespace {

Index rounds() { return quick() ? 60 : 1500; }

template <class T>
T edge_value() {
  using Limits = std::numeric_limits<T>;
  constexpr T kValues[] = {Limits::min(), -2, -1, 0, 1, 17, 64, 65, Limits::max() - 1, Limits::max()};
  return kValues[between(0, std::ssize(kValues) - 1)];
}

Context any_machine(Context context, Index most_threads) {
  context.caches = plausible({up_to(1 << 20), up_to(1 << 27)});
  return with_threads(context, up_to(most_threads));
}

TEST(a_corrupted_batch_is_served_or_refused_before_anything_is_written) {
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
      victim[between(0, std::ssize(victim) - 1)] = edge_value<std::int32_t>();
    }
    const AttentionLayer layer = {dtype, 2, 1, size, cache, {1, 0}, round % 2 == 0, max(0, edge_value<std::int32_t>())};
    const PagedBatch batch = {6,          {query.at(), 2 * size, size}, out.at(), numbers[0],
                              numbers[1], {numbers[2].data(), 2},       2};
    if (!refusal([&] { paged_attention(any_machine(context, 4), layer, batch); }).empty()) {
      ++refused;
      CHECK(out.same_as(Buffer(dtype, out.size())), round);
    }

    const std::vector<double> before = memory.values();
    const Index slots[] = {between(-1, 63), edge_value<Index>()};
    const Heads<const std::byte> rows = {query.at(), size, size};
    const bool served = refusal([&] { write_kv_cache(context, cache, rows, rows, slots); }).empty();
    CHECK(served == (slots[1] >= -1 && slots[1] < 64) && (served || memory.values() == before), slots[1]);
  }
  CHECK(refused > rounds() / 10 && refused < rounds() * 9 / 10, refused);
}

// Multiplies two rows with whatever the bytes now say, and unpacks a row. Returns whether they were refused.
bool is_refused(const Context& context, std::span<const std::byte> bytes) {
  std::unique_ptr<Weight> weight;
  if (!refusal([&] { weight = open_weight(context, "linear", bytes, Dtype::kFloat32); }).empty()) return true;
  const auto [dtype, n, k] = weight->shape();
  const Buffer x = Buffer::random(dtype, 2 * k);
  const Buffer out(dtype, 2 * n);
  linear(context, {weight->shape(), {weight.get()}}, 2, {.x = {x.at(), k}, .out = {out.at(), n}});
  const Index last_row[] = {n - 1};
  refusal([&] { weight->unpack_rows(context, last_row, x.at()); });
  return false;
}

TEST(a_corrupted_header_is_refused_or_stays_inside_its_weight) {
  Index refused = 0;
  for (Index round = 0; round < rounds(); ++round) {
    const WeightShape shape = {Dtype::kFloat32, between(1, 40), between(1, 70)};
    const quantized::Scheme scheme = {.n = shape.n, .k = shape.k, .type_index = round % 3, .group_size = 32};
    const std::vector<std::byte> zeros(shape.n * shape.k * 4);
    const StoredWeight weight =
        round % 2 == 0 ? StoredWeight::quantized(context, shape.dtype, scheme, {zeros.data(), zeros.data()})
                       : StoredWeight::packed(context, shape, {zeros.data(), shape.k, 1});
    weight.bytes()[between(36, 79)] = static_cast<std::byte>(edge_value<std::int8_t>());
    refused += is_refused(context, weight.bytes());
  }
  CHECK(refused > rounds() / 10 && refused < rounds() * 9 / 10, refused);
}

// The lists of outliers, at the end of a compressed weight, are not checked when it is opened.
TEST(a_corrupted_compressed_weight_is_refused_or_stays_inside_its_memory) {
  const WeightShape shape = {Dtype::kBFloat16, 125, 203};
  const Buffer values = compressible_values(shape.n * shape.k);
  const std::optional weight = StoredWeight::compressed(context, shape, {values.at(), shape.k, 1});
  CHECK(weight.has_value());
  const std::span bytes = weight->bytes();
  const std::vector intact(bytes.begin(), bytes.end());
  const Index count = rounds() / 4;
  Index refused = 0;
  for (Index round = 0; round < count; ++round) {
    std::ranges::copy(intact, bytes.begin());
    for (Index i = 0; i < (round % 2 == 0 ? 1 : 20); ++i) {
      const Index at = round % 2 == 0 ? between(36, 79) : std::ssize(bytes) - between(1, 256);
      bytes[at] = static_cast<std::byte>(edge_value<std::int8_t>());
    }
    refused += is_refused(context, bytes);
  }
  CHECK(refused > 0 && refused <= count / 2 + 1, refused);
}

std::unique_ptr<Weight> any_weight(const Context& context, const WeightShape& shape) {
  static const std::byte kSomewhere{};
  switch (between(0, 3)) {
    case 0: return weight_for_planning(context, shape);
    case 1: return plain::view(context, shape, {&kSomewhere, shape.k, 1});
    case 2: return plain::view(context, shape, {&kSomewhere, 1, shape.n});
    default:
      const auto inputs = static_cast<quantized::Inputs>(between(0, 3));
      return weight_for_planning(context, shape.dtype,
                                 {.n = shape.n, .k = shape.k, .group_size = 128, .inputs = inputs});
  }
}

TEST(any_tiling_covers_its_output_within_its_bounds) {
  for (Index round = 0; round < rounds(); ++round) {
    const std::unique_ptr weight = any_weight(context, {kAllDtypes[round % kDtypes], up_to(1 << 17), up_to(1 << 17)});
    const LinearLayer layer = {.shape = weight->shape(), .projection = {weight.get()}};
    const Index m = up_to(1 << 11);
    const Tuning tuning = random_tuning();
    Context machine = any_machine(context, 1024);
    if (round % 4 == 0 && m * layer.shape.n < 1 << 20) machine.tuning = &tuning;
    const Tiling tiling = choose_tiling(machine, layer, m);
    const Blocking& blocking = tiling.blocking;
    CHECK(tiling.workers >= 1 && tiling.workers <= machine.threads, round);
    CHECK(blocking.slice_k > 0 && blocking.kc % blocking.slice_k == 0, round);
    CHECK(bytes_of<WorkerMemory>(layer, tiling) <= bytes_of<WorkerMemory>(layer, largest_tiling(machine, layer, m)),
          round);
    Index area = 0;
    for (Index task = 0; task < tiling.tasks(); ++task) {
      const Interval rows = tiling.rows_of(task);
      const Interval columns = tiling.columns_of(task);
      CHECK(rows.size() > 0 && rows.size() <= blocking.mc, round);
      CHECK(columns.size() > 0 && columns.size() <= blocking.nc_panels * kPanel, round);
      area += rows.size() * columns.size();
    }
    CHECK(area == m * layer.shape.n, round);
  }
}

TEST(any_attention_schedule_has_each_row_once_within_its_bounds) {
  for (Index round = 0; round < rounds(); ++round) {
    std::vector<Request> requests(between(1, 5));
    Index queries = 0;
    for (Request& request : requests) {
      request = {.queries = up_to(1 << 10) - 1, .first_position = up_to(1 << 17) - 1};
      request.length = request.first_position + request.queries;
      queries += request.queries;
    }
    const Index kv_heads = between(1, 4);
    const AttentionLayer layer = {.heads = kv_heads * between(1, 9),
                                  .kv_heads = kv_heads,
                                  .head_size = up_to(576),
                                  .causal = round % 2 == 0,
                                  .window = round % 3 == 0 ? up_to(1 << 12) : 0};
    const Context machine = any_machine(context, 1024);
    const ScheduleBounds bounds = schedule_bounds(machine, layer, {std::ssize(requests), queries});
    std::vector<QueryBlock> blocks(bounds.blocks);
    const AttentionSchedule schedule = schedule_attention(machine, layer, requests, blocks.data());
    CHECK(std::ssize(schedule.whole) + std::ssize(schedule.split) <= bounds.blocks, round);
    CHECK(std::ssize(schedule.split) <= bounds.split_blocks && schedule.max_rows <= bounds.rows, round);
    Index rows = 0;
    for (const std::span part : {schedule.whole, schedule.split}) {
      for (const QueryBlock& block : part) {
        const Interval seen =
            layer.visible(*block.request, between(block.rows.begin, block.rows.end - 1) / layer.gqa_ratio());
        CHECK(block.rows.size() <= schedule.max_rows && block.tokens.begin <= seen.begin &&
              seen.end <= block.tokens.end);
        rows += block.rows.size();
      }
    }
    CHECK(rows == queries * layer.heads, round);
  }
}

}  // namespace
}  // namespace cpu_ops::test
