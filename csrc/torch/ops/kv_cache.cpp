// The ops that write to a paged KV cache.
#include "torch/ops/kv_cache.h"

#include <array>
#include <bit>

#include "core/attention/rotary.h"
#include "torch/ops/attention_checks.h"
#include "torch/support/c_call.h"
#include "torch/support/recording.h"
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

// The checked arguments of a write to the cache.
struct WriteArguments {
  WriteArguments(const char* op, Tensor key, Tensor value, const Tensor& kv_cache, Tensor slot_mapping, double k_scale,
                 double v_scale)
      : keys(op, "key", std::move(key)),
        memory(op, "kv_cache", kv_cache),
        cache(open_cache(op, memory, keys, k_scale, v_scale)),
        slots(op, "slot_mapping", std::move(slot_mapping)),
        values(op, "value", std::move(value)) {
    memory.writable();
    slots.with_dims(1, "[tokens]").as_integers(ScalarType::Long).apart_from(memory);
    for (Argument* argument : {&keys, &values}) {
      argument->with_dtype(scalar_type(cache.dtype), cache.format == CacheFormat::kLikeQuery ? "kv_cache" : "key")
          .with_shape(std::array{slots.size(0), cache.heads, cache.shape.head_size},
                      "[tokens, num_kv_heads, head_size]")
          .dense_rows()
          .apart_from(memory);
    }
  }

  void record_check_of_slots() const {
    record_check({&slots}, [cache = cache, slots = slots.elements<const Index>()] { check_slots(cache, slots); });
  }

  Argument keys;
  Argument memory;
  KvCache cache;
  Argument slots;
  Argument values;
};

void write_kv_cache_op(Tensor key, Tensor value, const Tensor& kv_cache, Tensor slot_mapping, double k_scale,
                       double v_scale) {
  const WriteArguments write("write_kv_cache", std::move(key), std::move(value), kv_cache, std::move(slot_mapping),
                             k_scale, v_scale);
  write.record_check_of_slots();
  run_and_record(
      "cpu_ops::write_kv_cache",
      [context = current_context(), cache = write.cache, keys = write.keys.heads(), values = write.values.heads(),
       slots = write.slots.elements<const Index>()] { write_kv_cache(context, cache, keys, values, slots); });
}

// Rotates the queries and keys, writes the keys and values to the cache, and returns the queries.
Tensor rotary_write_op(MaybeTensor given, Tensor query_tensor, Tensor key, Tensor value, const Tensor& kv_cache,
                       Tensor slot_mapping, Tensor cos_tensor, Tensor sin_tensor, MaybeTensor query_norm,
                       MaybeTensor key_norm, double norm_eps, Index norm_lanes, double k_scale, double v_scale) {
  constexpr const char* kOp = "rotary_write";
  const WriteArguments write(kOp, std::move(key), std::move(value), kv_cache, std::move(slot_mapping), k_scale,
                             v_scale);
  const Index tokens = write.slots.size(0);
  const Index head_size = write.cache.shape.head_size;
  if (head_size % 2 != 0) write.keys.refuse(" has a head size of ", head_size, ", but it must be even");

  Argument query(kOp, "query", std::move(query_tensor));
  query.with_dims(3, "[tokens, heads, head_size]").with_dtype(write.keys.dtype(), "key");
  query.with_shape(std::array{tokens, query.size(1), head_size}, "[tokens, heads, head_size]").dense_rows();
  query.apart_from(write.memory);

  Argument cos(kOp, "cos", std::move(cos_tensor));
  Argument sin(kOp, "sin", std::move(sin_tensor));
  const Index width = cos.with_dims(2, "[tokens, width]").size(1) == head_size ? head_size : head_size / 2;
  const auto table_of = [&](Argument& table) -> Rows<const float> {
    table.with_dtype(ScalarType::Float).with_shape(std::array{tokens, width}, "[tokens, head_size or half of it]");
    return {table.dense_rows().apart_from(write.memory).elements<const float>().data(), table.stride(0)};
  };
  const auto weight_of = [&](const char* name, MaybeTensor& tensor) -> const std::byte* {
    if (!tensor) return nullptr;
    Argument weight(kOp, name, *tensor);
    tensor =
        weight.with_dtype(query.dtype(), "query").with_shape(std::array{head_size}, "[head_size]").dense().tensor();
    return weight.bytes();
  };
  if (norm_lanes < 1 || norm_lanes > kMaxNormLanes || !std::has_single_bit(static_cast<unsigned>(norm_lanes))) {
    refuse(kOp, "norm_lanes is ", norm_lanes, ", but must be a power of two, and at most ", kMaxNormLanes);
  }
  RotaryWrite step = {
      .query_heads = query.size(1),
      .queries = query.heads(),
      .keys = write.keys.heads(),
      .values = write.values.heads(),
      .slots = write.slots.elements<const Index>(),
      .cos = table_of(cos),
      .sin = table_of(sin),
      .second_half = width - head_size / 2,
      .query_norm = weight_of("query_norm", query_norm),
      .key_norm = weight_of("key_norm", key_norm),
      .norm_eps = static_cast<float>(norm_eps),
      .norm_lanes = norm_lanes,
  };
  Tensor out = output(kOp, std::move(given), query.shape(), query.dtype(),
                      {&query, &write.keys, &write.values, &write.memory, &write.slots, &cos, &sin});
  step.out = static_cast<std::byte*>(out.data_ptr());
  write.record_check_of_slots();
  run_and_record("cpu_ops::_rotary_write",
                 [context = current_context(), cache = write.cache, step] { rotary_write(context, cache, step); });
  return out;
}

}  // namespace

KvCache open_cache(const char* op, Argument& cache, const Argument& key_or_query, double k_scale, double v_scale) {
  constexpr const char* kAxes = "[num_blocks, num_kv_heads, block_size, 2 * head_size]";
  cache.with_dims(4, kAxes);
  if (cache.size(1) < 1 || cache.size(3) % 2 != 0) cache.refuse(" has shape ", cache.shape(), ", but must be ", kAxes);
  const BlockShape shape = {cache.size(2), cache.size(3) / 2};
  check_head_size(cache, shape.head_size);
  check_length(cache, cache.size(0), "blocks");
  check_block(cache, shape.size);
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

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def(
      "write_kv_cache(Tensor key, Tensor value, Tensor(a!) kv_cache, Tensor slot_mapping, float k_scale=1.0, "
      "float v_scale=1.0) -> ()");
  define_with_out<rotary_write_op>(
      m, "_rotary_write",
      "Tensor query, Tensor key, Tensor value, Tensor(b!) kv_cache, Tensor slot_mapping, Tensor cos, Tensor sin, "
      "Tensor? query_norm=None, Tensor? key_norm=None, float norm_eps=0.0, int norm_lanes=1, float k_scale=1.0, "
      "float v_scale=1.0");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) {
  m.impl("write_kv_cache", TORCH_BOX(&write_kv_cache_op));
}

CPU_OPS_EXPORT(write_kv_cache, "write_kv_cache", write_kv_cache_op)
CPU_OPS_EXPORT(rotary_write, "_rotary_write", rotary_write_op)

}  // namespace cpu_ops
