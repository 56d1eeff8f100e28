// The sampling ops of vLLM's model runner. As in runner.cpp, their names and arguments are vLLM's.
// `expanded_idx_mapping` gives, for each row of logits, its request's row in the runner's tables.
#include "core/sampling/sampling.h"

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "core/parallel/tasks.h"
#include "torch/support/runtime.h"
#include "torch/vllm/checked_array.h"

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

// Calls run(row, scratch) for each row of logits, in parallel.
template <class Run>
void for_each_row(const Context& context, const Argument& logits, const Run& run) {
  const Index workers = min(context.threads, logits.size(0));
  const Index stride = round_up(kScratchPerToken * logits.size(1), kHardwareLine);
  auto* const scratch =
      reinterpret_cast<float*>(context.workspace(workers * stride * static_cast<Index>(sizeof(float))));
  run_queued(context, logits.size(0), workers, [&](Index row, Index worker) { run(row, scratch + worker * stride); });
}

// Samples from the same distribution as vLLM's Gumbel sampler, by another method. The random number is always a double,
// which satisfies either value of `use_fp64`. A temperature of zero means greedy.
Tensor gumbel_sample(const Tensor& logits_tensor, const Tensor& expanded_idx_mapping, const Tensor& temperature,
                     const Tensor& seeds, const Tensor& positions, bool apply_temperature, bool is_drafting,
                     bool /*use_fp64*/) {
  const Argument logits = open_logits(__func__, logits_tensor);
  const Int64s states(__func__, "expanded_idx_mapping", expanded_idx_mapping);
  const Float32s temperatures(__func__, "temperature", temperature);
  const Int64s seed(__func__, "seeds", seeds);
  const Int64s position(__func__, "positions", positions);

  struct Draw {
    float scale;
    double uniform;
  };
  std::vector<std::optional<Draw>> draws(logits.size(0));
  for (Index row = 0; row < logits.size(0); ++row) {
    const Index state = states(row);
    if (state < 0 || !(temperatures(state) > 0) || std::isinf(temperatures(state))) continue;
    draws[row] = {apply_temperature ? 1 / temperatures(state) : 1,
                  uniform_draw(seed(state), position(row), is_drafting ? 1 : 0)};
  }

  const Context context = current_context();
  const Dtype dtype = logits.float_dtype();
  const std::byte* const data = logits.bytes();
  Tensor result = allocate(std::array{logits.size(0)}, ScalarType::Long);
  auto* const tokens = static_cast<Index*>(result.data_ptr());
  for_each_row(context, logits, [&](Index row, float* scratch) {
    const Logits one = {context.kernels(dtype).rowwise, dtype, data + row * logits.stride(0) * element_bytes(dtype),
                        logits.size(1)};
    const std::optional<Draw>& draw = draws[row];
    tokens[row] = draw ? sample_token(one, draw->scale, draw->uniform, scratch) : greedy_token(one);
  });
  return result;
}

void top_k_top_p(const Tensor& logits_tensor, const std::optional<Tensor>& k, const std::optional<Tensor>& p) {
  Argument logits = open_logits(__func__, logits_tensor);
  float* const data = logits.with_dtype(ScalarType::Float).writable().elements<float>().data();
  const std::array shape = {logits.size(0)};
  std::optional<Argument> top_k = optional_argument(__func__, "k", k);
  std::optional<Argument> top_p = optional_argument(__func__, "p", p);
  if (top_k) top_k->with_shape(shape, "[rows]").as_integers(ScalarType::Long);
  if (top_p) top_p->with_shape(shape, "[rows]").as_floats();
  const Index* const counts = top_k ? top_k->elements<const Index>().data() : nullptr;
  const float* const shares = top_p ? top_p->elements<const float>().data() : nullptr;

  const Context context = current_context();
  for_each_row(context, logits, [&](Index row, float* scratch) {
    float* const first = data + row * logits.stride(0);
    keep_top(context.kernels(Dtype::kFloat32).rowwise, {first, first + logits.size(1)}, counts ? counts[row] : 0,
             shares ? shares[row] : 1, scratch);
  });
}

// The address and the present value of the logit of each of the first `count` tokens in row `state` of `tokens`.
std::vector<std::pair<float*, float>> save_logits(const Float32s& logits, Index row, const Int32s& tokens, Index state,
                                                  Index count) {
  std::vector<std::pair<float*, float>> saved;
  for (Index i = 0; i < count; ++i) {
    float& logit = logits(row, tokens(state, i));
    saved.emplace_back(&logit, logit);
  }
  return saved;
}

// Masks all but the allowed tokens, adds the biases, and masks stop tokens until a request has its minimum length.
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
  const Int32s min_length(__func__, "min_lens", min_lens);
  const Int32s stop_count(__func__, "num_stop_token_ids", num_stop_token_ids);
  const Int32s may_restore(__func__, "restore_when_all_masked", restore_when_all_masked);
  const Int32s stops(__func__, "stop_token_ids", stop_token_ids);

  for (Index row = 0; row < logits.rows(); ++row) {
    const Index state = states(row);
    const std::span<float> all(&logits(row), logits.columns());
    if (const auto kept = save_logits(logits, row, allowed, state, allowed_count(state)); !kept.empty()) {
      std::ranges::fill(all, kMasked);
      for (const auto& [logit, value] : kept) *logit = value;
    }
    for (Index i = 0; i < biased_count(state); ++i) logits(row, biased(state, i)) += bias(state, i);

    if (position(row) + 1 >= min_length(state)) continue;
    const auto barred = save_logits(logits, row, stops, state, stop_count(state));
    for (const auto& [logit, value] : barred) *logit = kMasked;
    // If a grammar allowed only stop tokens, no token is left now. Then the stop tokens are allowed after all.
    if (check_all_masked_rows && may_restore(state) != 0 && std::ranges::count(all, kMasked) == std::ssize(all)) {
      for (const auto& [logit, value] : barred) *logit = std::isfinite(value) ? value : kMasked;
    }
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def(
      "_gumbel_sample(Tensor logits, Tensor expanded_idx_mapping, Tensor temperature, Tensor seeds, Tensor positions, "
      "bool apply_temperature, bool is_drafting, bool use_fp64) -> Tensor");
  m.def("_top_k_top_p(Tensor(a!) logits, Tensor? k, Tensor? p) -> ()");
  m.def(
      "_apply_logit_bias(Tensor(a!) logits, Tensor expanded_idx_mapping, Tensor positions, "
      "Tensor num_allowed_token_ids, Tensor allowed_token_ids, Tensor num_logit_bias, Tensor logit_bias_token_ids, "
      "Tensor logit_bias, Tensor min_lens, Tensor num_stop_token_ids, Tensor restore_when_all_masked, "
      "Tensor stop_token_ids, bool check_all_masked_rows) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CPU, m) {
  m.impl("_gumbel_sample", TORCH_BOX(&gumbel_sample));
  m.impl("_top_k_top_p", TORCH_BOX(&top_k_top_p));
  m.impl("_apply_logit_bias", TORCH_BOX(&apply_logit_bias));
}

}  // namespace cpu_ops
