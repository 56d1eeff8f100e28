#include "core/attention/kv_cache.h"

#include <cstring>

#include "core/error.h"
#include "core/parallel/tasks.h"

namespace cpu_ops {

void check_slots(const KvCache& cache, std::span<const Index> slots) {
  const Index count = cache.blocks * cache.shape.size;
  for (Index i = 0; i < std::ssize(slots); ++i) {
    if (slots[i] < -1 || slots[i] >= count) {
      refuse(cache.is_latent() ? "latent_attention" : "write_kv_cache", "slot_mapping[", i, "] is ", slots[i],
             ", but kv_cache has ", count, " slots, and only -1 skips a token");
    }
  }
}

// Every node gets workers, however few the tokens are. Each head is then written by the node that attention prefers
// for it, which also puts its pages there.
KvWriter::KvWriter(const Context& context, const KvCache& cache, std::span<const Index> slots, Index elements)
    : cache_(cache),
      kernels_(context.kernels(cache.dtype).attention[static_cast<int>(cache.format)]),
      slots_(slots),
      workers_(round_up(workers_for(context, elements, context.tuning->kv_writes_per_worker), context.nodes)),
      tasks_per_head_(ceil_div(workers_, cache.heads)) {}

// Tokens that go to consecutive slots of one panel are written in one call.
void KvWriter::run(Index task, KeysOf keys_of, Heads<const std::byte> values) const {
  const Index head = task / tasks_per_head_;
  const Index tokens = std::ssize(slots_);
  for (Index i = 0, count = 0; i < tokens; i += count) {
    count = 1;
    if (slots_[i] < 0) continue;
    const Index block = slots_[i] / cache_.shape.size;
    const Index offset = slots_[i] % cache_.shape.size;
    while (i + count < tokens && (offset + count) % kPanel != 0 && slots_[i + count] == slots_[i] + count) ++count;
    if (block % tasks_per_head_ != task % tasks_per_head_) continue;
    kernels_.write({
        .keys = keys_of({i, i + count}, head),
        .values = {values.at(i, head, element_bytes(cache_.dtype)), values.token_stride},
        .block = cache_.memory.at(block, head, kernels_.cache_bytes),
        .shape = cache_.shape,
        .offset = offset,
        .count = count,
        .key_scale = cache_.key_scale,
        .value_scale = cache_.value_scale,
    });
  }
}

void write_kv_cache(const Context& context, const KvCache& cache, Heads<const std::byte> keys,
                    Heads<const std::byte> values, std::span<const Index> slots) {
  check_slots(cache, slots);
  if (context.checks_only) return;
  const KvWriter writer(context, cache, slots, std::ssize(slots) * cache.heads * cache.shape.head_size);
  const auto keys_of = [&](Interval tokens, Index head) -> Rows<const std::byte> {
    return {keys.at(tokens.begin, head, element_bytes(cache.dtype)), keys.token_stride};
  };
  run_ranged(context, writer.tasks(), writer.workers(), [&](Index task, Index) { writer.run(task, keys_of, values); });
}

void write_latent_cache(const KvCache& cache, Rows<const std::byte> latents, std::span<const Index> slots) {
  check_slots(cache, slots);
  const Index bytes = element_bytes(cache.dtype);
  const Index row_bytes = cache.shape.head_size * bytes;
  for (Index i = 0; i < std::ssize(slots); ++i) {
    if (slots[i] < 0) continue;
    std::byte* const block = cache.memory.at(slots[i] / cache.shape.size, 0, bytes);
    std::memcpy(block + slots[i] % cache.shape.size * row_bytes, latents.data + i * latents.stride * bytes, row_bytes);
  }
}

}  // namespace cpu_ops
