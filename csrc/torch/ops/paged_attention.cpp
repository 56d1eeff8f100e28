// The ops on a paged KV cache.
#include <array>

#include "core/attention/paged.h"
#include "torch/ops/attention_checks.h"
#include "torch/support/c_call.h"
#include "torch/support/registration.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

CacheFormat format_of(const Argument& cache) {
  if (cache.dtype() == ScalarType::Float8_e4m3fn) return CacheFormat::kFloat8E4M3;
  return cache.dtype() == ScalarType::Float8_e5m2 ? CacheFormat::kFloat8E5M2 : CacheFormat::kLikeQuery;
}

float check_scale(const char* op, const char* name, double value, CacheFormat format) {
  const auto scale = static_cast<float>(value);
  if (format == CacheFormat::kLikeQuery && value != 1)
    refuse(op, name, " is ", value, ", but only a float8 kv_cache takes a scale");
  if (!std::isnormal(scale) || scale < 0) refuse(op, name, " is ", value, ", but must be positive");
  return scale;
}

// A float8 cache does not say which dtype it is used with, so `key_or_query` does.
KvCache open_cache(const char* op, Argument& cache, const Argument& key_or_query, double k_scale, double v_scale) {
  constexpr const char* kAxes = "[num_blocks, num_kv_heads, block_size, 2 * head_size]";
  cache.with_dims(4, kAxes);
  if (cache.size(1) < 1 || cache.size(3) % 2 != 0) cache.refuse(" has shape ", cache.shape(), ", but must be ", kAxes);
  const BlockShape shape = {cache.size(2), cache.size(3) / 2};
  check_head_size(cache, shape.head_size);
  check_length(cache, cache.size(0), "blocks");
  if (shape.size < 1 || shape.size % kPanel != 0) {
    cache.refuse(" has a block size of ", shape.size, ", but it must be a positive multiple of ", kPanel);
  }
  if (cache.size(0) > 0 && (cache.stride(3) != 1 || cache.stride(2) != cache.size(3))) {
    cache.refuse(" has strides of ", cache.stride(2), " and ", cache.stride(3),
                 " in a block, but blocks must be dense");
  }
  const CacheFormat format = format_of(cache);
  return {(format == CacheFormat::kLikeQuery ? cache : key_or_query).float_dtype(),
          cache.size(0),
          cache.size(1),
          shape,
          {cache.bytes(), cache.stride(0), cache.stride(1)},
          format,
          check_scale(op, "k_scale", k_scale, format),
          check_scale(op, "v_scale", v_scale, format)};
}

void write_kv_cache_op(Tensor key, Tensor value, const Tensor& kv_cache, Tensor slot_mapping, double k_scale,
                       double v_scale) {
  constexpr const char* kOp = "write_kv_cache";
  Argument keys(kOp, "key", std::move(key));
  Argument memory(kOp, "kv_cache", kv_cache);
  const KvCache cache = open_cache(kOp, memory, keys, k_scale, v_scale);
  memory.writable();
  Argument slots(kOp, "slot_mapping", std::move(slot_mapping));
  slots.with_dims(1, "[tokens]").as_integers(ScalarType::Long).apart_from(memory);

  Argument values(kOp, "value", std::move(value));
  for (Argument* argument : {&keys, &values}) {
    argument->with_dtype(scalar_type(cache.dtype), cache.format == CacheFormat::kLikeQuery ? "kv_cache" : "key")
        .with_shape(std::array{slots.size(0), cache.heads, cache.shape.head_size}, "[tokens, num_kv_heads, head_size]")
        .dense_rows()
        .apart_from(memory);
  }
  write_kv_cache(current_context(), cache, keys.heads(), values.heads(), slots.elements<const Index>());
}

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

  Argument lengths(kOp, "seq_lens", std::move(seq_lens));
  const Index requests = lengths.with_dims(1, "[requests]").as_integers(ScalarType::Int).size(0);
  Argument starts(kOp, "query_start_loc", std::move(query_start_loc));
  starts.with_shape(std::array{requests + 1}, "[requests + 1]").as_integers(ScalarType::Int);
  Argument table(kOp, "block_table", std::move(block_table));
  table.with_dims(2, "[requests, blocks]").as_integers(ScalarType::Int);
  if (table.size(0) < requests) table.refuse(" has ", table.size(0), " rows, but seq_lens has ", requests, " requests");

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
  Tensor out =
      output(kOp, std::move(given), query.shape(), query.dtype(), {&query, &memory, &lengths, &starts, &table});
  paged_attention(current_context(), layer,
                  {
                      .tokens = query.size(0),
                      .query = query.heads(),
                      .out = static_cast<std::byte*>(out.data_ptr()),
                      .query_start_loc = starts.elements<const std::int32_t>(),
                      .seq_lens = lengths.elements<const std::int32_t>(),
                      .block_table = {table.elements<const std::int32_t>().data(), table.stride(0)},
                      .table_width = table.size(1),
                  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def(
      "write_kv_cache(Tensor key, Tensor value, Tensor(a!) kv_cache, Tensor slot_mapping, float k_scale=1.0, "
      "float v_scale=1.0) -> ()");
  define_with_out<paged_attention_op>(
      m, "paged_attention",
      "Tensor query, Tensor kv_cache, Tensor block_table, Tensor query_start_loc, Tensor seq_lens, float? scale=None, "
      "bool causal=True, int? sliding_window=None, float? softcap=None, Tensor? alibi_slopes=None, Tensor? sinks=None, "
      "float k_scale=1.0, float v_scale=1.0");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) {
  m.impl("write_kv_cache", TORCH_BOX(&write_kv_cache_op));
}

CPU_OPS_EXPORT(write_kv_cache, "write_kv_cache", write_kv_cache_op)
CPU_OPS_EXPORT(paged_attention, "paged_attention", paged_attention_op)

}  // namespace cpu_ops
