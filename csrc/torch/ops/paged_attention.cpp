// Attention over a paged KV cache.
#include <array>

#include "torch/ops/attention_checks.h"
#include "torch/ops/kv_cache.h"
#include "torch/ops/paged_call.h"
#include "torch/support/c_call.h"
#include "torch/support/recording.h"
#include "torch/support/registration.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

Tensor paged_attention_op(MaybeTensor given, Tensor query_tensor, const Tensor& kv_cache, Tensor block_table,
                          Tensor query_start_loc, Tensor seq_lens, std::optional<double> scale, bool causal,
                          std::optional<Index> sliding_window, std::optional<double> softcap, MaybeTensor alibi_slopes,
                          MaybeTensor sinks, double k_scale, double v_scale) {
  constexpr const char* kOp = "paged_attention";
  Argument query(kOp, "query", std::move(query_tensor));
  Argument memory(kOp, "kv_cache", kv_cache);
  const KvCache cache = open_cache(kOp, memory, query, k_scale, v_scale);
  const Index head_size = cache.shape.head_size;

  query.with_dims(3, "[tokens, heads, head_size]").with_dtype(scalar_type(cache.dtype), "kv_cache").dense_rows();
  if (query.size(2) != head_size) query.refuse(" has a head size of ", query.size(2), ", but kv_cache has ", head_size);
  check_gqa_ratio(query, query.size(1), cache.heads);

  const PagedBatchArguments step(kOp, std::move(block_table), std::move(query_start_loc), std::move(seq_lens));

  if (sliding_window && *sliding_window < 1) {
    refuse(kOp, "sliding_window is ", *sliding_window, ", but must be at least 1, or None");
  }
  const auto cap = static_cast<float>(softcap.value_or(0));
  if (softcap && !(std::isnormal(cap) && cap > 0)) refuse(kOp, "softcap is ", cap, ", but must be positive, or None");

  const auto per_head = [&](const char* name, MaybeTensor& tensor) -> const float* {
    if (!tensor) return nullptr;
    tensor = Argument(kOp, name, *tensor).with_shape(std::array{query.size(1)}, "[heads]").as_floats().tensor();
    return static_cast<const float*>(tensor->data_ptr());
  };
  const AttentionLayer layer = {
      .dtype = cache.dtype,
      .heads = query.size(1),
      .kv_heads = cache.heads,
      .head_size = head_size,
      .cache = cache,
      .scoring = {softmax_scale(kOp, scale, head_size), cap},
      .causal = causal,
      .window = min(sliding_window.value_or(0), Index{1} << 32),
      .slopes = per_head("alibi_slopes", alibi_slopes),
      .sinks = per_head("sinks", sinks),
  };
  Tensor out = output(kOp, std::move(given), query.shape(), query.dtype(),
                      {&query, &memory, &step.lengths, &step.starts, &step.table});
  const PagedCall call(current_context(), layer, step, step.batch(query, out));
  run_and_record("cpu_ops::paged_attention", [call] { call.run([] {}); });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  define_with_out<paged_attention_op>(
      m, "paged_attention",
      "Tensor query, Tensor kv_cache, Tensor block_table, Tensor query_start_loc, Tensor seq_lens, float? scale=None, "
      "bool causal=True, int? sliding_window=None, float? softcap=None, Tensor? alibi_slopes=None, Tensor? sinks=None, "
      "float k_scale=1.0, float v_scale=1.0");
}

CPU_OPS_EXPORT(paged_attention, "paged_attention", paged_attention_op)

}  // namespace cpu_ops
