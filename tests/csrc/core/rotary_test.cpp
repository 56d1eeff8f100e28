// The fused rotary embedding and KV write, against a reference in double and against the plain write.
#include "core/attention/rotary.h"

#include <cmath>

#include "buffer.h"
#include "harness.h"

namespace cpu_ops::test {
namespace {

constexpr Index kBlocks = 3;
constexpr Index kBlockSize = 32;
constexpr Index kHeads = 3;
constexpr float kEps = 1e-3F;

// The keys are the queries, so the rotated queries also say what the cache must hold.
struct Case {
  Dtype dtype;
  Index head_size;
  bool has_norm;
  bool has_wide_tables;
  std::vector<Index> slots;

  Index tokens = std::ssize(slots);
  Index width = kHeads * head_size;
  Index table_width = has_wide_tables ? head_size : head_size / 2;
  Buffer x = Buffer::random(dtype, tokens* width);
  Buffer values = Buffer::random(dtype, tokens* width);
  Buffer weight = Buffer::random(dtype, head_size);
  Buffer cos = Buffer::random(Dtype::kFloat32, tokens* table_width);
  Buffer sin = Buffer::random(Dtype::kFloat32, tokens* table_width);

  [[nodiscard]] Buffer new_cache() const { return {dtype, kBlocks * kBlockSize * 2 * width}; }
  [[nodiscard]] Heads<const std::byte> heads(const Buffer& buffer) const { return {buffer.at(), width, head_size}; }

  [[nodiscard]] KvCache cache_in(const Buffer& memory) const {
    const Index block = kBlockSize * 2 * head_size;
    return {dtype, kBlocks, kHeads, {kBlockSize, head_size}, {memory.at(), kHeads * block, block}};
  }

  void run(const Context& context, const Buffer& cache, const Buffer& out) const {
    const std::byte* const norm = has_norm ? weight.at() : nullptr;
    rotary_write(context, cache_in(cache),
                 {.query_heads = kHeads,
                  .queries = heads(x),
                  .keys = heads(x),
                  .values = heads(values),
                  .slots = slots,
                  .cos = {cos.floats(), table_width},
                  .sin = {sin.floats(), table_width},
                  .second_half = table_width - head_size / 2,
                  .query_norm = norm,
                  .key_norm = norm,
                  .norm_eps = kEps,
                  .norm_lanes = 16,
                  .out = out.at()});
  }

  [[nodiscard]] double expected(Index index) const {
    const Index head = round_down(index, head_size);
    double squares = 0;
    for (Index i = 0; i < head_size; ++i) squares += x[head + i] * x[head + i];
    const double factor = 1 / std::sqrt(squares / static_cast<double>(head_size) + kEps);
    const auto normed = [&](Index i) { return has_norm ? x[head + i] * factor * weight[i] : x[head + i]; };
    const Index half = head_size / 2;
    const Index i = index - head;
    const Index angle = index / width * table_width + i % table_width;
    return normed(i) * cos[angle] + (i < half ? -normed(i + half) : normed(i - half)) * sin[angle];
  }
};

// A run of slots that crosses a panel and a block, a skipped token, and two lone ones.
std::vector<Index> ragged_slots() {
  std::vector<Index> slots = {95, -1, 0};
  for (Index slot = 13; slot < 51; ++slot) slots.push_back(slot);
  return slots;
}

TEST(rotary_write_rotates_and_stores_what_a_plain_write_would) {
  Tuning eager = *context.tuning;
  eager.kv_writes_per_worker = 1;
  for (const Dtype dtype : kAllDtypes) {
    for (const Index head_size : {2, 38, 64}) {
      for (const int variant : {0, 1, 2, 3}) {
        const Case test = {dtype, head_size, (variant & 1) != 0, (variant & 2) != 0, ragged_slots()};
        Context threaded = with_threads(context, between(1, 7));
        threaded.tuning = &eager;
        const Buffer cache = test.new_cache();
        const Buffer out(dtype, test.x.size());
        test.run(threaded, cache, out);
        for (Index i = 0; i < out.size(); ++i) {
          const double expected = test.expected(i);
          CHECK(std::abs(out[i] - expected) <= half_step(dtype, expected) + 2e-6, head_size, variant, i);
        }
        const Buffer plain = test.new_cache();
        write_kv_cache(context, test.cache_in(plain), test.heads(out), test.heads(test.values), test.slots);
        CHECK(cache.same_as(plain), head_size, variant);
      }
    }
  }
}

TEST(rotary_write_refuses_a_bad_slot_before_it_writes) {
  const Case test = {Dtype::kBFloat16, 16, false, false, {0, kBlocks * kBlockSize}};
  const Buffer cache = test.new_cache();
  const Buffer out(test.dtype, test.x.size());
  const std::string message = refusal([&] { test.run(context, cache, out); });
  CHECK(message.find("slot_mapping[1] is 96") != std::string::npos, message);
  CHECK(cache.same_as(test.new_cache()) && out.same_as(Buffer(test.dtype, out.size())));
}

}  // namespace
}  // namespace cpu_ops::test
