// The sampling ops of vLLM's model runner. `expanded_idx_mapping` takes a row of logits to a row of request
// state.
#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "core/sampling.h"
#include "core/tasks.h"
#include "torch/checked_array.h"
#include "torch/runtime.h"

namespace cpu_ops {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

Argument open_logits(const char* op, const Tensor& tensor) {
  Argument logits(op, "logits", tensor);
  logits.with_dims(2, "[rows, vocabulary]");
  if (logits.size(1) == 0 || (logits.size(1) > 1 && logits.stride(1) != 1))
    logits.refuse(" must have dense rows, not empty");
  return logits;
}

// Calls run(row, scratch).
template <class Run>
void for_each_row(const Context& context, const Argument& logits, const Run& run) {
  const Index workers = min(context.threads, logits.size(0));
  const Index stride = round_up(kScratchPerToken * logits.size(1), kCacheLine);
  auto* const scratch =
      reinterpret_cast<float*>(context.workspace(workers * stride * static_cast<Index>(sizeof(float))));
  run_queued(context, logits.size(0), workers, [&](Index row, Index worker) { run(row, scratch + worker * stride); });
}

// Draws from the distribution that vLLM's Gumbel sampler has. The draw is a double whatever `use_fp64` says.
Tensor gumbel_sample(const Tensor& logits_tensor, const Tensor& expanded_idx_mapping, const Tensor& temperature,
                     const Tensor& seeds, const Tensor& positions, bool apply_temperature, bool is_drafting,
                     bool /*use_fp64*/) {
  const Argument logits = open_logits(__func__, logits_tensor);
  const Int64s states(__func__, "expanded_idx_mapping", expanded_idx_mapping);
  const Float32s heat(__func__, "temperature", temperature);
  const Int64s seed(__func__, "seeds", seeds);
  const Int64s position(__func__, "positions", positions);

  struct Draw {
    float scale;
    double uniform;
  };
  std::vector<std::optional<Draw>> draws(logits.size(0));
  for (Index row = 0; row < logits.size(0); ++row) {
    const Index state = states(row);
    if (state < 0 || !(heat(state) > 0) || std::isinf(heat(state))) continue;
    draws[row] = {apply_temperature ? 1 / heat(state) : 1,
                  uniform_draw(seed(state), position(row), is_drafting ? 1 : 0)};
  }

  const Context context = current_context();
  const Kernels& kernels = context.kernels(logits.float_dtype());
  const std::byte* const data = logits.bytes();
  Tensor result = allocate(std::array{logits.size(0)}, ScalarType::Long);
  auto* const tokens = static_cast<Index*>(result.data_ptr());
  for_each_row(context, logits, [&](Index row, float* scratch) {
    const Logits one = {kernels, data + row * logits.stride(0) * kernels.element_bytes, logits.size(1)};
    const std::optional<Draw>& draw = draws[row];
    tokens[row] = draw ? sample_token(one, draw->scale, draw->uniform, scratch) : greedy_token(one);
  });
  return result;
}

void top_k_top_p(const Tensor& logits_tensor, const std::optional<Tensor>& k, const std::optional<Tensor>& p) {
  Argument logits = open_logits(__func__, logits_tensor);
  float* const data = logits.with_dtype(ScalarType::Float).elements<float>().data();
  const std::array shape = {logits.size(0)};
  std::optional<Argument> top_k;
  std::optional<Argument> top_p;
  const Index* counts = nullptr;
  const float* shares = nullptr;
  if (k)
    counts = top_k.emplace(__func__, "k", *k)
                 .with_shape(shape, "[rows]")
                 .as_integers(ScalarType::Long)
                 .elements<Index>()
                 .data();
  if (p) shares = top_p.emplace(__func__, "p", *p).with_shape(shape, "[rows]").as_floats().elements<float>().data();

  const Context context = current_context();
  for_each_row(context, logits, [&](Index row, float* scratch) {
    float* const first = data + row * logits.stride(0);
    keep_top(context.kernels(Dtype::kFloat32), {first, first + logits.size(1)}, counts ? counts[row] : 0,
             shares ? shares[row] : 1, scratch);
  });
}

// The logits of the first `count` tokens that `tokens` lists for a request.
std::vector<std::pair<float*, float>> remember(const Float32s& logits, Index row, const Int32s& tokens, Index state,
                                               Index count) {
  std::vector<std::pair<float*, float>> saved;
  for (Index i = 0; i < count; ++i) {
    float& logit = logits(row, tokens(state, i));
    saved.emplace_back(&logit, logit);
  }
  return saved;
}

// Keeps only the allowed tokens, adds the biases, and bars stop tokens until a request has its least length.
void apply_logit_bias(const Tensor& logits_tensor, const Tensor& expanded_idx_mapping, const Tensor& positions,
                      const Tensor& num_allowed_token_ids, const Tensor& allowed_token_ids,
                      const Tensor& num_logit_bias, const Tensor& logit_bias_token_ids, const Tensor& logit_bias,
                      const Tensor& min_lens, const Tensor& num_stop_token_ids, const Tensor& restore_when_all_masked,
                      const Tensor& stop_token_ids, bool check_all_masked_rows) {
  const Float32s logits(__func__, "logits", open_logits(__func__, logits_tensor).tensor());
  const Int64s states(__func__, "expanded_idx_mapping", expanded_idx_mapping);
  const Int64s position(__func__, "positions", positions);
  const Int32s allowed_count(__func__, "num_allowed_token_ids", num_allowed_token_ids);
  const Int32s allowed(__func__, "allowed_token_ids", allowed_token_ids);
  const Int32s biased_count(__func__, "num_logit_bias", num_logit_bias);
  const Int32s biased(__func__, "logit_bias_token_ids", logit_bias_token_ids);
  const Float32s bias(__func__, "logit_bias", logit_bias);
  const Int32s least_length(__func__, "min_lens", min_lens);
  const Int32s stop_count(__func__, "num_stop_token_ids", num_stop_token_ids);
  const Int32s may_restore(__func__, "restore_when_all_masked", restore_when_all_masked);
  const Int32s stops(__func__, "stop_token_ids", stop_token_ids);

  for (Index row = 0; row < logits.rows(); ++row) {
    const Index state = states(row);
    const std::span<float> all(&logits(row), logits.columns());
    if (const auto kept = remember(logits, row, allowed, state, allowed_count(state)); !kept.empty()) {
      std::ranges::fill(all, kMasked);
      for (const auto& [logit, value] : kept) *logit = value;
    }
    for (Index i = 0; i < biased_count(state); ++i) logits(row, biased(state, i)) += bias(state, i);

    if (position(row) + 1 >= least_length(state)) continue;
    const auto barred = remember(logits, row, stops, state, stop_count(state));
    for (const auto& [logit, value] : barred) *logit = kMasked;
    // A grammar may have left nothing but stop tokens.
    if (check_all_masked_rows && may_restore(state) != 0 && std::ranges::count(all, kMasked) == std::ssize(all)) {
      for (const auto& [logit, value] : barred) *logit = std::isfinite(value) ? value : kMasked;
    }
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def(
      "_gumbel_sample(Tensor logits, Tensor expanded_idx_mapping, Tensor temperature, Tensor seeds, Tensor "
      "positions, "
      "bool apply_temperature, bool is_drafting, bool use_fp64) -> Tensor");
  m.def("_top_k_top_p(Tensor(a!) logits, Tensor? k, Tensor? p) -> ()");
  m.def(
      "_apply_logit_bias(Tensor(a!) logits, Tensor expanded_idx_mapping, Tensor positions, Tensor "
      "num_allowed_token_ids, "
      "Tensor allowed_token_ids, Tensor num_logit_bias, Tensor logit_bias_token_ids, Tensor logit_bias, "
      "Tensor min_lens, "
      "Tensor num_stop_token_ids, Tensor restore_when_all_masked, Tensor stop_token_ids, bool "
      "check_all_masked_rows) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CPU, m) {
  m.impl("_gumbel_sample", TORCH_BOX(&gumbel_sample));
  m.impl("_top_k_top_p", TORCH_BOX(&top_k_top_p));
  m.impl("_apply_logit_bias", TORCH_BOX(&apply_logit_bias));
}

}  // namespace cpu_ops
