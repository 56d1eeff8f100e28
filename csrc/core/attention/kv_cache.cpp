#include "core/attention/kv_cache.h"

#include "core/error.h"
#include "core/parallel/tasks.h"

namespace cpu_ops {

void write_kv_cache(const Context& context, const KvCache& cache, Heads<const std::byte> keys,
                    Heads<const std::byte> values, std::span<const Index> slots) {
  const Index tokens = std::ssize(slots);
  const Index block_size = cache.shape.size;
  for (Index i = 0; i < tokens; ++i) {
    if (slots[i] < -1 || slots[i] >= cache.blocks * block_size) {
      refuse("write_kv_cache", "slot_mapping[", i, "] is ", slots[i], ", but kv_cache has ", cache.blocks * block_size,
             " slots, and only -1 skips a token");
    }
  }
  if (context.checks_only) return;

  const AttentionKernels& writer = context.kernels(cache.dtype).attention[static_cast<int>(cache.format)];
  const Index bytes = element_bytes(cache.dtype);
  const Index workers =
      workers_for(context, tokens * cache.heads * cache.shape.head_size, context.tuning->kv_writes_per_worker);

  // A task writes one head of every parts-th block, so no two tasks write to the same cache line. Tokens that go to
  // consecutive slots of a block are written in one call.
  const Index parts = ceil_div(workers, cache.heads);
  run_ranged(context, cache.heads * parts, workers, [&](Index task, Index) {
    const Index head = task / parts;
    for (Index i = 0, count = 0; i < tokens; i += count) {
      count = 1;
      if (slots[i] < 0) continue;
      const Index block = slots[i] / block_size;
      const Index offset = slots[i] % block_size;
      while (i + count < tokens && offset + count < block_size && slots[i + count] == slots[i] + count) ++count;
      if (block % parts != task % parts) continue;
      writer.write({
          .keys = {keys.at(i, head, bytes), keys.token_stride},
          .values = {values.at(i, head, bytes), values.token_stride},
          .block = cache.memory.at(block, head, writer.cache_bytes),
          .shape = cache.shape,
          .offset = offset,
          .count = count,
          .key_scale = cache.key_scale,
          .value_scale = cache.value_scale,
      });
    }
  });
}

}  // namespace cpu_ops
