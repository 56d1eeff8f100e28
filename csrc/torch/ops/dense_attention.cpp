// Attention on dense tensors, with the meaning of scaled_dot_product_attention.
#include <vector>

#include "core/attention/attention.h"
#include "torch/ops/attention_checks.h"
#include "torch/support/c_call.h"
#include "torch/support/recording.h"
#include "torch/support/registration.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

constexpr const char* kOp = "attention";
constexpr Index kHeadAxis = -3;

// `axis` is negative, and counts from the end. These follow broadcasting: a missing axis has size 1, and an axis of
// size 1 has stride 0.
Index size_of(const Argument& tensor, Index axis) { return -axis <= tensor.dims() ? tensor.size(axis) : 1; }
Index stride_of(const Argument& tensor, Index axis) { return size_of(tensor, axis) == 1 ? 0 : tensor.stride(axis); }

// The output's shape: [batch..., heads, queries, head_size].
std::vector<Index> broadcast_shape(const Argument& query, const Argument& key, bool enable_gqa) {
  const Index dims = max(query.dims(), key.dims());
  std::vector<Index> shape(dims);
  for (Index axis = -dims; axis < 0; ++axis) {
    const Index query_size = size_of(query, axis);
    const Index key_size = size_of(key, axis);
    shape[dims + axis] = query_size;
    if (axis > kHeadAxis || key_size == query_size || key_size == 1) continue;
    if (axis == kHeadAxis && enable_gqa) {
      check_gqa_ratio(query, query_size, key_size);
    } else if (query_size == 1) {
      shape[dims + axis] = key_size;
    } else {
      key.refuse(" has shape ", key.shape(), ", but must broadcast with query's ", query.shape(),
                 axis == kHeadAxis ? "; for grouped heads, pass enable_gqa=True" : "");
    }
  }
  return shape;
}

MaskKind check_mask(Argument& mask, const Argument& query, std::span<const Index> scores) {
  const Index dims = std::ssize(scores);
  bool fits = mask.dims() <= dims;
  for (Index axis = -dims; axis < 0; ++axis)
    fits &= size_of(mask, axis) == 1 || size_of(mask, axis) == scores[dims + axis];
  if (!fits) mask.refuse(" has shape ", mask.shape(), ", but must broadcast to ", Shape(scores.data(), scores.size()));
  if (mask.dtype() != ScalarType::Bool && mask.dtype() != ScalarType::Float && mask.dtype() != query.dtype()) {
    mask.refuse(" is ", name_of(mask.dtype()), ", but must be bool, float32 or like query");
  }

  if (stride_of(mask, -1) != 0) mask.dense_rows();
  if (mask.dtype() == ScalarType::Bool) return MaskKind::kBool;
  return mask.dtype() == ScalarType::Float ? MaskKind::kFloat32 : MaskKind::kQueryDtype;
}

// One entry of the batch. `index` counts through all axes of `shape` that come before the heads.
template <class Byte>
Heads<Byte> batch_entry(const Argument& tensor, std::span<const Index> shape, Index index) {
  Index offset = 0;
  for (Index axis = kHeadAxis - 1; -axis <= std::ssize(shape); --axis) {
    const Index size = shape[shape.size() + axis];
    offset += index % size * stride_of(tensor, axis);
    index /= size;
  }
  return {tensor.bytes() + offset * tensor.tensor().element_size(), stride_of(tensor, -2),
          stride_of(tensor, kHeadAxis)};
}

Tensor attention_op(MaybeTensor given, Tensor query_tensor, Tensor key_tensor, Tensor value_tensor,
                    MaybeTensor attn_mask, bool is_causal, std::optional<double> scale, bool enable_gqa) {
  Argument query(kOp, "query", std::move(query_tensor));
  Argument key(kOp, "key", std::move(key_tensor));
  Argument value(kOp, "value", std::move(value_tensor));
  const Dtype dtype = query.float_dtype();
  for (Argument* argument : {&query, &key, &value}) {
    if (argument->dims() < 2)
      argument->refuse(" has shape ", argument->shape(), ", but must be [..., length, head_size]");
    check_length(*argument, argument->size(-2), "tokens");
    argument->with_dtype(query.dtype(), "query").dense_rows();
  }
  const Index head_size = query.size(-1);
  check_head_size(query, head_size);
  if (key.size(-1) != head_size) key.refuse(" has a head size of ", key.size(-1), ", but query has ", head_size);
  value.with_shape(key.shape(), "key's");

  const std::vector<Index> shape = broadcast_shape(query, key, enable_gqa);
  Scoring scoring = {.scale = softmax_scale(kOp, scale, head_size)};
  std::optional<Argument> mask;
  if (attn_mask) {
    std::vector<Index> scores = shape;
    scores.back() = key.size(-2);
    scoring.mask = check_mask(mask.emplace(kOp, "attn_mask", std::move(*attn_mask)), query, scores);
  }

  // A given `out` may have its heads and tokens in either order in memory.
  Argument out(kOp, "out", given ? std::move(*given) : allocate(shape, query.dtype()));
  if (out.with_dtype(query.dtype(), "query").with_shape(shape, "the result's").tensor().numel() == 0)
    return out.tensor();
  out.writable().sharing_no_memory_with({&query, &key, &value, or_null(mask)});
  if (stride_of(out, -1) > 1) out.refuse(" must have dense rows");
  const Index heads = size_of(out, kHeadAxis);
  std::vector<Request> requests(out.tensor().numel() / (heads * query.size(-2) * head_size));
  for (Index i = 0; i < std::ssize(requests); ++i) {
    requests[i] = {
        .queries = query.size(-2),
        .length = key.size(-2),
        .query = batch_entry<const std::byte>(query, shape, i),
        .out = batch_entry<std::byte>(out, shape, i),
        .mask = mask ? batch_entry<const std::byte>(*mask, shape, i) : Heads<const std::byte>{},
        .keys = batch_entry<const std::byte>(key, shape, i),
        .values = batch_entry<const std::byte>(value, shape, i),
    };
  }
  const AttentionLayer layer = {
      .dtype = dtype,
      .heads = heads,
      .kv_heads = size_of(key, kHeadAxis),
      .head_size = head_size,
      .scoring = scoring,
      .causal = is_causal,
      .mask_is_per_row = mask && stride_of(*mask, -1) == 0,
  };
  run_and_record("cpu_ops::attention", [context = current_context(), layer, requests = std::move(requests)] {
    attention(context, layer, requests);
  });
  return out.tensor();
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  define_with_out<attention_op>(m, "attention",
                                "Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, bool is_causal=False, "
                                "float? scale=None, bool enable_gqa=False");
}

CPU_OPS_EXPORT(attention, "attention", attention_op)

}  // namespace cpu_ops
