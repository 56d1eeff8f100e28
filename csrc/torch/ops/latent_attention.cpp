// Multi-head latent attention: writes a step's latent vectors to a paged cache, and attends to that cache.
#include "torch/ops/attention_checks.h"
#include "torch/ops/paged_call.h"
#include "torch/support/c_call.h"
#include "torch/support/recording.h"
#include "torch/support/registration.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

constexpr const char* kOp = "latent_attention";

KvCache open_latent_cache(Argument& cache, Index rope_size) {
  cache.with_dims(3, "[num_blocks, block_size, head_size]").writable();
  const BlockShape shape = {.size = cache.size(1), .head_size = cache.size(2), .key_only_size = rope_size};
  check_head_size(cache, shape.head_size);
  check_length(cache, cache.size(0), "blocks");
  check_block(cache, shape.size);
  if (rope_size < 1 || rope_size >= shape.head_size) {
    refuse(kOp, "rope_size is ", rope_size, ", but must be from 1 to ", shape.head_size - 1);
  }
  return {cache.float_dtype(), cache.size(0), 1, shape, {cache.bytes(), cache.stride(0), 0}};
}

// All heads share one key for each token, its `latent`. The value is that key without its last rope_size elements.
Tensor latent_attention_op(MaybeTensor given, Tensor query_tensor, Tensor latent_tensor, const Tensor& cache_tensor,
                           Tensor slot_mapping, Tensor block_table, Tensor query_start_loc, Tensor seq_lens,
                           Index rope_size, double scale) {
  Argument memory(kOp, "cache", cache_tensor);
  const KvCache cache = open_latent_cache(memory, rope_size);
  const Index head_size = cache.shape.head_size;
  Argument query(kOp, "query", std::move(query_tensor));
  const Index tokens = query.with_dims(3, "[tokens, heads, head_size]").size(0);
  query.with_shape(std::array{tokens, query.size(1), head_size}, "[tokens, heads, head_size]");
  Argument latent(kOp, "latent", std::move(latent_tensor));
  latent.with_shape(std::array{tokens, head_size}, "[tokens, head_size]");
  for (Argument* input : {&query, &latent}) input->with_dtype(memory.dtype(), "cache").dense_rows().apart_from(memory);
  Argument slots(kOp, "slot_mapping", std::move(slot_mapping));
  slots.with_shape(std::array{tokens}, "[tokens]").as_integers(ScalarType::Long).apart_from(memory);
  const PagedBatchArguments step(kOp, std::move(block_table), std::move(query_start_loc), std::move(seq_lens));

  const AttentionLayer layer = {
      .dtype = cache.dtype,
      .heads = query.size(1),
      .kv_heads = 1,
      .head_size = head_size,
      .cache = cache,
      .scoring = {softmax_scale(kOp, scale, head_size)},
      .causal = true,
  };
  Tensor out = output(kOp, std::move(given), std::array{tokens, layer.heads, layer.value_size()}, query.dtype(),
                      {&query, &latent, &memory, &slots, &step.lengths, &step.starts, &step.table});
  const std::span slot_list = slots.elements<const Index>();
  record_check({&slots}, [cache, slot_list] { check_slots(cache, slot_list); });
  const PagedCall call(current_context(), layer, step, step.batch(query, out));
  const Rows<const std::byte> rows = {latent.bytes(), latent.stride(0)};
  run_and_record("cpu_ops::_latent_attention",
                 [cache, rows, slot_list, call] { call.run([&] { write_latent_cache(cache, rows, slot_list); }); });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  define_with_out<latent_attention_op>(
      m, "_latent_attention",
      "Tensor query, Tensor latent, Tensor(b!) cache, Tensor slot_mapping, Tensor block_table, Tensor query_start_loc, "
      "Tensor seq_lens, int rope_size, float scale");
}

CPU_OPS_EXPORT(latent_attention, "_latent_attention", latent_attention_op)

}  // namespace cpu_ops
