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

// The task's next tokens from `token` on that go to consecutive slots of one panel. They are written in one call.
Interval KvWriter::next_run(Index task, Index token) const {
  const Index tokens = std::ssize(slots_);
  const auto is_ours = [&](Index slot) {
    return slot >= 0 && slot / cache_.shape.size % tasks_per_head_ == task % tasks_per_head_;
  };
  while (token < tokens && !is_ours(slots_[token])) ++token;
  Index end = min(token + 1, tokens);
  while (end < tokens && slots_[end] == slots_[end - 1] + 1 && slots_[end] % cache_.shape.size % kPanel != 0) ++end;
  return {token, end};
}

void KvWriter::run(Index task, KeysOf keys_of, Heads<const std::byte> values) const {
  const Index head = task / tasks_per_head_;
  const auto block_of = [&](Interval run) {
    return cache_.memory.at(slots_[run.begin] / cache_.shape.size, head, kernels_.cache_bytes);
  };
  for (Interval run = next_run(task, 0), next; run.size() > 0; run = next) {
    next = next_run(task, run.end);
    kernels_.write({
        .keys = keys_of(run, head),
        .values = {values.at(run.begin, head, element_bytes(cache_.dtype)), values.token_stride},
        .block = block_of(run),
        .shape = cache_.shape,
        .offset = slots_[run.begin] % cache_.shape.size,
        .count = run.size(),
        .key_scale = cache_.key_scale,
        .value_scale = cache_.value_scale,
        .next_block = next.size() > 0 ? block_of(next) : nullptr,
        .next_offset = next.size() > 0 ? slots_[next.begin] % cache_.shape.size : 0,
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
