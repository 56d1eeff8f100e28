// A plan is prepared once, and then runs many times on new data without allocating.
#include <atomic>
#include <cstdlib>
#include <new>
#include <numeric>

#include "core/attention/paged.h"
#include "core/linear/linear.h"
#include "core/moe/moe.h"
#include "core/weights/plain.h"
#include "harness.h"
#include "weights.h"

namespace {

std::atomic<long> allocations = 0;

void* counted_allocation(std::size_t bytes, std::size_t alignment) {
  ++allocations;
  void* const memory = std::aligned_alloc(alignment, (bytes / alignment + 1) * alignment);
  return memory ? memory : throw std::bad_alloc();
}

}  // namespace

// Every container and smart pointer in this program allocates through these.
void* operator new(std::size_t bytes) { return counted_allocation(bytes, alignof(std::max_align_t)); }
void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept { return operator new(bytes); }
void* operator new(std::size_t bytes, std::align_val_t to) {
  return counted_allocation(bytes, static_cast<std::size_t>(to));
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t, std::align_val_t) noexcept { std::free(memory); }

namespace cpu_ops::test {
namespace {

constexpr Dtype kDtype = Dtype::kBFloat16;

Index runs() { return quick() ? 3 : 20; }

template <class Call>
long allocations_in(const Call& call) {
  const long before = allocations;
  call();
  return allocations - before;
}

// Many workers, but no threads, since starting one allocates. It has no workspace of its own to fall back on.
Context for_plans(const Context& context) {
  static const Tuning kEager = {.weights_per_worker = 1, .attention_per_worker = 1, .kv_writes_per_worker = 1};
  Context result = without_threads(with_threads(context, 20));
  result.tuning = &kEager;
  result.workspace = [](Index) -> std::byte* { fail("a plan asked the context for a workspace"); };
  return result;
}

TEST(allocations_are_counted) {
  std::vector<int> numbers;
  CHECK(allocations_in([&] { numbers.resize(between(1, 9)); }) == 1);
}

TEST(a_linear_plan_runs_many_times_with_no_allocation_in_every_format) {
  const WeightShape shape = {kDtype, 384, 160};
  const Buffer values = compressible_values(shape.n * shape.k, 701, 0x3fff);
  const Matrix matrix = {values.at(), shape.k, 1};
  const Buffer scales = Buffer::random(Dtype::kFloat32, shape.n);
  const quantized::Scheme scheme = {
      .n = shape.n, .k = shape.k, .group_size = shape.k, .inputs = quantized::Inputs::kInt8};
  const std::unique_ptr plain = plain::view(context, shape, matrix);
  const StoredWeight packed = StoredWeight::packed(context, shape, matrix);
  const StoredWeight compressed = StoredWeight::compressed(context, shape, matrix).value();
  const StoredWeight int8 = StoredWeight::quantized(context, kDtype, scheme, {values.at(), scales.at()});
  const Buffer norm = Buffer::random(kDtype, shape.k);

  for (const Weight* const weight :
       {static_cast<const Weight*>(plain.get()), packed.get(), compressed.get(), int8.get()}) {
    const Index m = 3;
    const LinearLayer layer = {
        .shape = shape, .projection = {weight}, .fusion = {{norm.at(), 1e-5F}, Activation::kSilu, true}};
    const LinearPlan plan(for_plans(context), layer, m);
    const Guarded workspace(plan.workspace_bytes());
    for (Index run = 0; run < runs(); ++run) {
      const Index n = layer.out_columns();
      const Buffer x = Buffer::random(kDtype, m * shape.k);
      const Buffer out(kDtype, m * n);
      const Buffer expected(kDtype, m * n);
      const LinearBuffers buffers = {.x = {x.at(), shape.k}, .out = {out.at(), n}};
      CHECK(allocations_in([&] { plan.run(buffers, workspace.data()); }) == 0, weight->format_name());
      linear(context, layer, m, {.x = buffers.x, .out = {expected.at(), n}});
      CHECK(out.same_as(expected), weight->format_name(), run);
    }
  }
}

TEST(an_attention_plan_runs_many_different_batches_with_no_allocation) {
  constexpr Index kHeadSize = 16;
  constexpr Index kBlocks = 70;
  constexpr Index kWidth = 2 * kHeadSize;
  constexpr BatchLimits kLimits = {.requests = 3, .queries = 12};
  const Buffer memory = Buffer::random(kDtype, kBlocks * 16 * 2 * kHeadSize);
  const KvCache cache = {kDtype, kBlocks, 1, {16, kHeadSize}, {memory.at(), 32 * kHeadSize, 32 * kHeadSize}};
  const AttentionLayer layer = {kDtype, 2, 1, kHeadSize, cache, {.scale = 0.25F}, true};
  std::vector<std::int32_t> table(kBlocks);
  std::iota(table.begin(), table.end(), 0);

  const Context planned = for_plans(context);
  const PagedAttentionPlan plan(planned, layer, kLimits);
  const Guarded workspace(plan.workspace_bytes());
  for (Index run = 0; run < runs(); ++run) {
    // The requests and their lengths differ each time. The first is long enough to be split over the workers.
    std::vector<std::int32_t> starts = {0};
    std::vector<std::int32_t> lengths;
    for (Index i = between(1, kLimits.requests); i > 0; --i) {
      starts.push_back(starts.back() + between(1, 4));
      lengths.push_back(between(lengths.empty() ? kPartitionTokens + 1 : 4, kBlocks * 16));
    }
    const Index tokens = starts.back();
    const Buffer query = Buffer::random(kDtype, tokens * kWidth);
    const Buffer out(kDtype, query.size());
    PagedBatch batch = {tokens, {query.at(), kWidth, kHeadSize}, out.at(), starts, lengths, {table.data(), 0}, kBlocks};
    const Index slots[] = {lengths[0] - 1};
    CHECK(allocations_in([&] {
            write_kv_cache(planned, cache, batch.query, batch.query, slots);
            plan.run(batch, workspace.data());
          }) == 0);

    const Buffer expected(kDtype, query.size());
    batch.out = expected.at();
    paged_attention(context, layer, batch);
    CHECK(out.same_as(expected), run);

    // What changes between runs is still checked on each of them, before anything is written.
    const Buffer untouched(kDtype, query.size());
    batch.out = untouched.at();
    table[1] = kBlocks;
    CHECK(refusal([&] { plan.run(batch, workspace.data()); }).find("block_table[0, 1] is 70") != std::string::npos);
    table[1] = 1;
    batch.tokens = kLimits.queries + 1;
    CHECK(refusal([&] { plan.run(batch, workspace.data()); }).find("was prepared for 3 and 12") != std::string::npos);
    CHECK(untouched.same_as(Buffer(kDtype, query.size())));
  }
}

TEST(an_moe_plan_runs_many_different_routings_with_no_allocation) {
  constexpr Index kExperts = 4;
  constexpr Index kTokens = 9;
  constexpr Index kSize = 32;
  const Buffer values = Buffer::random(kDtype, kExperts * 2 * kSize * kSize);
  const StoredWeight gate_up =
      StoredWeight::packed(context, {kDtype, kExperts * 2 * kSize, kSize}, {values.at(), kSize, 1});
  const StoredWeight down = StoredWeight::packed(context, {kDtype, kExperts * kSize, kSize}, {values.at(), kSize, 1});
  const MoeLayer layer = {kDtype, kExperts, 2, kSize, kSize, {gate_up.get()}, {down.get()}};
  const MoePlan plan(for_plans(context), layer, kTokens);
  const Guarded workspace(plan.workspace_bytes());
  for (Index run = 0; run < runs(); ++run) {
    std::vector<std::int32_t> ids(2 * kTokens);
    for (std::int32_t& id : ids) id = between(-1, run % kExperts);
    const Buffer x = Buffer::random(kDtype, kTokens * kSize);
    const Buffer weights = Buffer::random(Dtype::kFloat32, 2 * kTokens);
    const Buffer out(kDtype, x.size());
    const Buffer expected(kDtype, x.size());
    MoeBuffers buffers = {{x.at(), kSize}, ids.data(), weights.floats(), out.at()};
    CHECK(allocations_in([&] { plan.run(buffers, workspace.data()); }) == 0);
    buffers.out = expected.at();
    moe(context, layer, kTokens, buffers);
    CHECK(out.same_as(expected), run);
  }
}

}  // namespace
}  // namespace cpu_ops::test
