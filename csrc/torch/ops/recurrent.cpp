// The ops of recurrent layers. contract/recurrent.h says what they compute.
#include "core/recurrent/recurrent.h"

#include <array>

#include "torch/support/c_call.h"
#include "torch/support/recording.h"
#include "torch/support/registration.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

// The checked arguments that all these ops end with.
struct StateArguments {
  StateArguments(const char* op_name, const Tensor& state_tensor, Tensor page_tensor, Tensor query_start_loc,
                 Tensor seq_lens, MaybeTensor draft_tensor)
      : op(op_name),
        state(op, "state", state_tensor),
        pages(op, "pages", std::move(page_tensor)),
        starts(op, "query_start_loc", std::move(query_start_loc)),
        lengths(op, "seq_lens", std::move(seq_lens)),
        drafts(optional_argument(op, "drafts", std::move(draft_tensor))) {
    state.with_dims(2, "[pages, elements]").writable();
    if (state.size(1) > 1 && state.stride(1) != 1) state.refuse(" has a stride of ", state.stride(1), " within a page");
    const Index requests = lengths.with_dims(1, "[requests]").as_integers(ScalarType::Int).apart_from(state).size(0);
    starts.with_shape(std::array{requests + 1}, "[requests + 1]").as_integers(ScalarType::Int).apart_from(state);
    pages.with_shape(std::array{requests}, "[requests]").as_integers(ScalarType::Int).apart_from(state);
    if (drafts) drafts->with_shape(std::array{requests}, "[requests]").as_integers(ScalarType::Int).apart_from(state);
  }

  RecurrentBatch checked_batch(Index tokens) const {
    RecurrentBatch batch = {{tokens, starts.elements<const std::int32_t>()},
                            lengths.elements<const std::int32_t>(),
                            pages.elements<const std::int32_t>(),
                            state.size(0)};
    if (drafts) batch.drafts = drafts->elements<const std::int32_t>();
    record_check({&pages, &starts, &lengths, drafts ? &*drafts : &lengths}, [batch, op = op] { batch.check(op); });
    return batch;
  }

  const char* op;
  Argument state;
  Argument pages;
  Argument starts;
  Argument lengths;
  std::optional<Argument> drafts;
};

Tensor causal_conv_op(MaybeTensor given, Tensor x_tensor, Tensor weight_tensor, MaybeTensor bias_tensor, bool silu,
                      const Tensor& state, Tensor pages, Tensor query_start_loc, Tensor seq_lens, MaybeTensor drafts) {
  constexpr const char* kOp = "causal_conv";
  StateArguments step(kOp, state, std::move(pages), std::move(query_start_loc), std::move(seq_lens), std::move(drafts));
  Argument x(kOp, "x", std::move(x_tensor));
  const Index channels = x.with_dims(2, "[tokens, channels]").dense_rows().apart_from(step.state).size(1);
  const Dtype dtype = x.float_dtype();
  Argument weight(kOp, "weight", std::move(weight_tensor));
  const Index width = weight.with_dims(2, "[width, channels]").size(0);
  if (width < 1 || width > kMaxConvWidth) weight.refuse(" has ", width, " rows, but must have 1 to ", kMaxConvWidth);
  weight.with_shape(std::array{width, channels}, "[width, channels]").with_dtype(x.dtype(), "x").dense();
  std::optional bias = optional_argument(kOp, "bias", std::move(bias_tensor));
  if (bias) bias->with_shape(std::array{channels}, "[channels]").with_dtype(x.dtype(), "x").dense();
  step.state.with_dtype(x.dtype(), "x")
      .with_shape(std::array{step.state.size(0), (width - 1) * channels}, "[pages, (width - 1) * channels]");

  Tensor out =
      output(kOp, std::move(given), x.shape(), x.dtype(),
             {&x, &weight, or_null(bias), &step.state, &step.pages, &step.starts, &step.lengths, or_null(step.drafts)});
  const CausalConv layer = {
      .dtype = dtype,
      .channels = channels,
      .width = width,
      .silu = silu,
      .weight = weight.bytes(),
      .bias = bias ? bias->bytes() : nullptr,
      .state = {step.state.bytes(), step.state.stride(0)},
      .x = {x.bytes(), x.stride(0)},
      .out = static_cast<std::byte*>(out.data_ptr()),
  };
  run_and_record("cpu_ops::_causal_conv", [context = current_context(), layer, batch = step.checked_batch(x.size(0))] {
    causal_conv(context, layer, batch);
  });
  return out;
}

// `extra` is Mamba2's skip [heads], or the delta rule's beta [tokens, heads].
template <ScanRule kRule>
Tensor scan_op(MaybeTensor given, Tensor query_tensor, Tensor key_tensor, Tensor value_tensor, Tensor time_tensor,
               Tensor time_bias_tensor, Tensor decay_rate_tensor, Tensor extra_tensor, const Tensor& state,
               Tensor pages, Tensor query_start_loc, Tensor seq_lens, MaybeTensor drafts, double beta_scale) {
  constexpr bool kIsMamba = kRule == ScanRule::kMamba2;
  const char* const op = name_of(kRule);
  StateArguments step(op, state, std::move(pages), std::move(query_start_loc), std::move(seq_lens), std::move(drafts));
  Argument query(op, "query", std::move(query_tensor));
  Argument key(op, "key", std::move(key_tensor));
  Argument value(op, "value", std::move(value_tensor));
  Argument time(op, "time", std::move(time_tensor));
  Argument time_bias(op, "time_bias", std::move(time_bias_tensor));
  Argument decay_rate(op, "decay_rate", std::move(decay_rate_tensor));
  Argument extra(op, kIsMamba ? "skip" : "beta", std::move(extra_tensor));

  const Dtype dtype =
      value.with_dims(3, "[tokens, heads, value_size]").dense_rows().apart_from(step.state).float_dtype();
  const Index tokens = value.size(0);
  const Index heads = value.size(1);
  const Index key_heads = key.with_dims(3, "[tokens, key_heads, key_size]").size(1);
  const Index key_size = key.size(2);
  if (key_heads < 1 || heads % key_heads != 0) {
    value.refuse(" has ", heads, " heads, but must have a multiple of the ", key_heads, " key heads");
  }
  if (key_size < 2 || key_size > kMaxKeySize || key_size % 2 != 0) {
    key.refuse(" has a size of ", key_size, ", but it must be even, and from 2 to ", kMaxKeySize);
  }
  const auto per_key_head = [&](Argument& argument) {
    argument.with_shape(std::array{tokens, key_heads, key_size}, "[tokens, key_heads, key_size]");
    return argument.with_dtype(value.dtype(), "value").dense_rows().apart_from(step.state).heads();
  };
  const auto per_token_and_head = [&](Argument& argument) {
    argument.with_shape(std::array{tokens, heads}, "[tokens, heads]");
    return argument.with_dtype(value.dtype(), "value").apart_from(step.state).heads();
  };
  const auto per_head = [&](Argument& argument) {
    return argument.with_shape(std::array{heads}, "[heads]").as_floats().elements<const float>().data();
  };
  step.state.with_dtype(ScalarType::Float)
      .with_shape(std::array{step.state.size(0), heads * key_size * value.size(2)},
                  "[pages, heads * key_size * value_size]");

  Scan layer = {
      .rule = kRule,
      .dtype = dtype,
      .heads = heads,
      .key_heads = key_heads,
      .key_size = key_size,
      .value_size = value.size(2),
      .time_biases = per_head(time_bias),
      .decay_rates = per_head(decay_rate),
      .skips = kIsMamba ? per_head(extra) : nullptr,
      .state = {step.state.elements<float>().data(), step.state.stride(0)},
      .queries = per_key_head(query),
      .keys = per_key_head(key),
      .values = value.heads(),
      .times = per_token_and_head(time),
      .betas = kIsMamba ? Heads<const std::byte>() : per_token_and_head(extra),
      .beta_scale = static_cast<float>(beta_scale),
  };
  for (Index head = 0; head < heads; ++head) {
    if (const float rate = layer.decay_rates[head]; rate > 0) {
      refuse(op, "decay_rate[", head, "] is ", rate, ", but must not be positive");
    }
  }
  Tensor out = output(op, std::move(given), value.shape(), value.dtype(),
                      {&query, &key, &value, &time, &time_bias, &decay_rate, &extra, &step.state, &step.pages,
                       &step.starts, &step.lengths, or_null(step.drafts)});
  layer.out = static_cast<std::byte*>(out.data_ptr());
  run_and_record(
      kIsMamba ? "cpu_ops::_mamba2" : "cpu_ops::_gated_delta_rule",
      [context = current_context(), layer, batch = step.checked_batch(tokens)] { scan(context, layer, batch); });
  return out;
}

Tensor mamba2_op(MaybeTensor out, Tensor query, Tensor key, Tensor value, Tensor time, Tensor time_bias,
                 Tensor decay_rate, Tensor skip, const Tensor& state, Tensor pages, Tensor query_start_loc,
                 Tensor seq_lens, MaybeTensor drafts) {
  return scan_op<ScanRule::kMamba2>(std::move(out), std::move(query), std::move(key), std::move(value), std::move(time),
                                    std::move(time_bias), std::move(decay_rate), std::move(skip), state,
                                    std::move(pages), std::move(query_start_loc), std::move(seq_lens),
                                    std::move(drafts), 1);
}

void save_drafts_op(const Tensor& saved_tensor, Tensor x_tensor, Tensor query_start_loc, Tensor draft_tensor) {
  constexpr const char* kOp = "save_drafts";
  Argument saved(kOp, "saved", saved_tensor);
  Argument x(kOp, "x", std::move(x_tensor));
  Argument starts(kOp, "query_start_loc", std::move(query_start_loc));
  Argument drafts(kOp, "drafts", std::move(draft_tensor));
  const Index bytes = element_bytes(saved.with_dims(2, "[rows, columns]").writable().float_dtype());
  if (saved.size(1) > 1 && saved.stride(1) != 1) saved.refuse(" has a stride of ", saved.stride(1), " within a row");
  const Index tokens = x.with_dims(2, "[tokens, columns]").size(0);
  x.with_shape(std::array{tokens, saved.size(1)}, "[tokens, columns]").with_dtype(saved.dtype(), "saved");
  x.dense_rows().apart_from(saved);
  const Index requests = drafts.with_dims(1, "[requests]").as_integers(ScalarType::Int).apart_from(saved).size(0);
  starts.with_shape(std::array{requests + 1}, "[requests + 1]").as_integers(ScalarType::Int).apart_from(saved);
  const RequestRows rows = {tokens, starts.elements<const std::int32_t>(), drafts.elements<const std::int32_t>()};
  run_and_record("cpu_ops::_save_drafts",
                 [rows, from = Rows<const std::byte>{x.bytes(), x.stride(0) * bytes},
                  to = Rows<std::byte>{saved.bytes(), saved.stride(0) * bytes}, row_bytes = x.size(1) * bytes,
                  capacity = saved.size(0)] { rows.save_drafts(from, to, row_bytes, capacity); });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  const std::string step =
      "Tensor(b!) state, Tensor pages, Tensor query_start_loc, Tensor seq_lens, Tensor? drafts=None";
  const std::string inputs = "Tensor query, Tensor key, Tensor value, Tensor time, Tensor time_bias, Tensor decay_rate";
  define_with_out<causal_conv_op>(m, "_causal_conv", "Tensor x, Tensor weight, Tensor? bias, bool silu, " + step);
  define_with_out<mamba2_op>(m, "_mamba2", inputs + ", Tensor skip, " + step);
  define_with_out<scan_op<ScanRule::kGatedDelta>>(m, "_gated_delta_rule",
                                                  inputs + ", Tensor beta, " + step + ", float beta_scale=1.0");
  m.def("_save_drafts(Tensor(a!) saved, Tensor x, Tensor query_start_loc, Tensor drafts) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) { m.impl("_save_drafts", TORCH_BOX(&save_drafts_op)); }

CPU_OPS_EXPORT(causal_conv, "_causal_conv", causal_conv_op)
CPU_OPS_EXPORT(save_drafts, "_save_drafts", save_drafts_op)
CPU_OPS_EXPORT(mamba2, "_mamba2", mamba2_op)
CPU_OPS_EXPORT(gated_delta_rule, "_gated_delta_rule", scan_op<ScanRule::kGatedDelta>)

}  // namespace cpu_ops
