// The bookkeeping ops of vLLM's model runner. They build the inputs of a step from the runner's tables, which have a
// row for each request, and update those tables afterwards.
//
// vLLM calls such ops in its own compiled extension, so their names, arguments and meanings are vLLM's, and the plugin
// registers ours under those names. Below, `place` is a request's index in this step's batch, and `state` is its row in
// the tables: idx_mapping[place].
#include <torch/csrc/stable/library.h>

#include <array>
#include <optional>

#include "torch/vllm/checked_array.h"

namespace cpu_ops {
namespace {

// Calls visit(place, state, tokens) for each request of the batch. `tokens` is its range of the step's tokens.
template <class Visit>
void for_each_request(const char* op, const Tensor& idx_mapping, const Tensor& query_start_loc, const Visit& visit) {
  const Int64s states(op, "idx_mapping", idx_mapping);
  const Int32s starts(op, "query_start_loc", query_start_loc);
  for (Index place = 0; place < states.rows(); ++place)
    visit(place, states(place), Interval{starts(place), starts(place + 1)});
}

std::int32_t narrow(Index x) { return static_cast<std::int32_t>(x); }

// Copies each request's blocks to its place in the batch, and zeroes the rows that pad the batch.
void gather_block_table(const Tensor& block_table, const Tensor& output, const Tensor& idx_mapping,
                        const Tensor& num_blocks, Index num_reqs_padded) {
  const Int32s table(__func__, "block_table", block_table);
  const Int32s out(__func__, "output", output);
  const Int64s states(__func__, "idx_mapping", idx_mapping);
  const Int32s used(__func__, "num_blocks", num_blocks);
  for (Index place = 0; place < states.rows(); ++place) {
    const Index state = states(place);
    for (Index b = 0, count = used(state); b < count; ++b) out(place, b) = table(state, b);
  }
  for (Index place = states.rows(); place < num_reqs_padded; ++place) {
    for (Index b = 0; b < out.columns(); ++b) out(place, b) = 0;
  }
}

// Finds the KV cache slot of each token of the step.
void compute_slot_mapping(const Tensor& block_table, const Tensor& slot_mapping, const Tensor& idx_mapping,
                          const Tensor& query_start_loc, const Tensor& positions, Index block_size,
                          bool mapping_enabled, Index pad_slot_id) {
  const Int32s table(__func__, "block_table", block_table);
  const Int64s slots(__func__, "slot_mapping", slot_mapping);
  const Int64s position(__func__, "positions", positions);
  if (block_size < 1) refuse(__func__, "block_size is ", block_size, ", but must be positive");
  for (Index t = 0; t < slots.rows(); ++t) slots(t) = pad_slot_id;
  for_each_request(__func__, idx_mapping, query_start_loc, [&](Index, Index state, Interval tokens) {
    if (!mapping_enabled || state < 0) return;
    for (Index t = tokens.begin; t < tokens.end; ++t) {
      slots(t) = table(state, position(t) / block_size) * block_size + position(t) % block_size;
    }
  });
}

// For requests that are still in prefill: copies this step's part of the prompt, and the tokens that follow that part.
void prepare_prefill_inputs(const Tensor& input_ids, const Tensor& next_prefill_tokens, const Tensor& idx_mapping,
                            const Tensor& query_start_loc, const Tensor& all_token_ids, const Tensor& prefill_len,
                            const Tensor& num_computed_tokens) {
  const Int32s inputs(__func__, "input_ids", input_ids);
  const Int32s upcoming(__func__, "next_prefill_tokens", next_prefill_tokens);
  const Int32s history(__func__, "all_token_ids", all_token_ids);
  const Int32s prompt(__func__, "prefill_len", prefill_len);
  const Int32s done(__func__, "num_computed_tokens", num_computed_tokens);
  for_each_request(__func__, idx_mapping, query_start_loc, [&](Index, Index state, Interval tokens) {
    Index at = done(state);
    if (at >= prompt(state)) return;
    for (Index t = tokens.begin; t < tokens.end; ++t) inputs(t) = history(state, at++);
    for (Index i = 0; i < upcoming.rows(); ++i, ++at) upcoming(i, state) = at < prompt(state) ? history(state, at) : 0;
  });
}

// Finds the position of each token, and the length that each request has after this step.
void prepare_pos_seq_lens(const Tensor& idx_mapping, const Tensor& query_start_loc, const Tensor& num_computed_tokens,
                          const Tensor& pos, const Tensor& seq_lens) {
  const Int32s done(__func__, "num_computed_tokens", num_computed_tokens);
  const Int64s position(__func__, "pos", pos);
  const Int32s lengths(__func__, "seq_lens", seq_lens);
  for (Index place = 0; place < lengths.rows(); ++place) lengths(place) = 0;
  for_each_request(__func__, idx_mapping, query_start_loc, [&](Index place, Index state, Interval tokens) {
    Index at = done(state);
    for (Index t = tokens.begin; t < tokens.end; ++t) position(t) = at++;
    lengths(place) = narrow(at);
  });
}

// M-RoPE gives a token a position on each of several axes. The prompt's positions are in a table. After the prompt, all
// axes have the token's index plus the request's `prefill_delta`.
void prepare_mrope_positions(const Tensor& positions, const Tensor& prefill_positions, const Tensor& prefill_delta,
                             const Tensor& idx_mapping, const Tensor& query_start_loc, const Tensor& prefill_lens,
                             const Tensor& num_computed_tokens) {
  const Int64s out(__func__, "positions", positions);
  const Int32s given(__func__, "prefill_positions", prefill_positions);
  const Int32s offset(__func__, "prefill_delta", prefill_delta);
  const Int32s prompt(__func__, "prefill_lens", prefill_lens);
  const Int32s done(__func__, "num_computed_tokens", num_computed_tokens);
  for_each_request(__func__, idx_mapping, query_start_loc, [&](Index, Index state, Interval tokens) {
    for (Index t = tokens.begin, at = done(state); t < tokens.end; ++t, ++at) {
      for (Index axis = 0; axis < out.rows(); ++axis) {
        out(axis, t) = at < prompt(state) ? given(state * out.rows() + axis, at) : at + offset(state);
      }
    }
  });
}

// For requests past their prompt: sets the inputs to the last sampled token and any draft tokens. Returns the indices
// of the step's tokens whose logits are needed, which are the last few of each request.
Tensor combine_sampled_and_draft_tokens(const Tensor& input_ids, const Tensor& idx_mapping,
                                        const Tensor& last_sampled_tokens, const Tensor& query_start_loc,
                                        const Tensor& seq_lens, const Tensor& prefill_len, const Tensor& draft_tokens,
                                        const Tensor& cu_num_logits, Index num_logits, Index num_new_sampled_tokens) {
  const Int32s inputs(__func__, "input_ids", input_ids);
  const Int64s sampled(__func__, "last_sampled_tokens", last_sampled_tokens);
  const Int32s lengths(__func__, "seq_lens", seq_lens);
  const Int32s prompt(__func__, "prefill_len", prefill_len);
  const Int64s drafts(__func__, "draft_tokens", draft_tokens);
  const Int32s logit_starts(__func__, "cu_num_logits", cu_num_logits);
  Tensor result = allocate(std::array{num_logits}, ScalarType::Long);
  const Int64s needed(__func__, "the result", result);
  for_each_request(__func__, idx_mapping, query_start_loc, [&](Index place, Index state, Interval tokens) {
    const Interval logits = {logit_starts(place), logit_starts(place + 1)};
    const Index first = tokens.end - logits.size();
    for (Index i = 0; i < logits.size(); ++i) needed(logits.begin + i) = first + i;

    const Index past_prompt = lengths(place) - prompt(state);
    if (past_prompt <= 0) return;
    if (num_new_sampled_tokens > 0 && past_prompt >= logits.size()) inputs(first) = narrow(sampled(state));
    for (Index i = num_new_sampled_tokens; i < logits.size(); ++i) {
      inputs(first + i) = narrow(drafts(state, i - num_new_sampled_tokens));
    }
  });
  return result;
}

// Does the work of prepare_pos_seq_lens and combine_sampled_and_draft_tokens, for a batch in which every request
// decodes one token. This op is our own, and vLLM has none like it.
void advance_decode(const Tensor& idx_mapping, const Tensor& num_computed_tokens, const Tensor& last_sampled_tokens,
                    const Tensor& input_ids, const Tensor& positions, const Tensor& seq_lens) {
  const Int64s states(__func__, "idx_mapping", idx_mapping);
  const Int32s done(__func__, "num_computed_tokens", num_computed_tokens);
  const Int64s sampled(__func__, "last_sampled_tokens", last_sampled_tokens);
  const Int32s inputs(__func__, "input_ids", input_ids);
  const Int64s position(__func__, "positions", positions);
  const Int32s lengths(__func__, "seq_lens", seq_lens);
  for (Index place = 0; place < states.rows(); ++place) {
    const Index state = states(place);
    inputs(place) = narrow(sampled(state));
    position(place) = done(state);
    lengths(place) = done(state) + 1;
  }
}

// Appends the sampled tokens to each request's history, and advances its count of computed tokens.
void post_update(const Tensor& idx_mapping, const Tensor& num_computed_tokens, const Tensor& last_sampled_tokens,
                 const std::optional<Tensor>& output_bin_counts, const Tensor& sampled_tokens,
                 const Tensor& num_sampled, const Tensor& num_rejected, const std::optional<Tensor>& query_start_loc,
                 const Tensor& all_token_ids, const Tensor& total_len) {
  const Int64s states(__func__, "idx_mapping", idx_mapping);
  const Int32s done(__func__, "num_computed_tokens", num_computed_tokens);
  const Int64s last(__func__, "last_sampled_tokens", last_sampled_tokens);
  const Int64s sampled(__func__, "sampled_tokens", sampled_tokens);
  const Int32s accepted(__func__, "num_sampled", num_sampled);
  const Int32s rejected(__func__, "num_rejected", num_rejected);
  const Int32s history(__func__, "all_token_ids", all_token_ids);
  const Int32s length(__func__, "total_len", total_len);
  std::optional<Int32s> counts;
  if (output_bin_counts) counts.emplace(__func__, "output_bin_counts", *output_bin_counts);
  std::optional<Int32s> starts;
  if (query_start_loc) starts.emplace(__func__, "query_start_loc", *query_start_loc);

  for (Index place = 0; place < states.rows(); ++place) {
    const Index state = states(place);
    if (state < 0) continue;
    for (Index i = 0; i < accepted(place); ++i) {
      const Index token = last(state) = sampled(place, i);
      // A token past the model's maximum length has no room in the history. It ends the request, so nothing reads it.
      if (length(state) < history.columns()) history(state, length(state)) = narrow(token);
      ++length(state);
      if (counts) ++(*counts)(state, token);
    }
    done(state) += (starts ? (*starts)(place + 1) - (*starts)(place) : 0) - rejected(place);
  }
}

// Returns, for each token of the step, the one that follows it in its request.
Tensor get_prompt_logprobs_token_ids(Index num_tokens, const Tensor& query_start_loc, const Tensor& idx_mapping,
                                     const Tensor& num_computed_tokens, const Tensor& all_token_ids) {
  const Int32s done(__func__, "num_computed_tokens", num_computed_tokens);
  const Int32s history(__func__, "all_token_ids", all_token_ids);
  Tensor result = allocate(std::array{num_tokens}, ScalarType::Long);
  const Int64s following(__func__, "the result", result);
  for (Index t = 0; t < num_tokens; ++t) following(t) = 0;
  for_each_request(__func__, idx_mapping, query_start_loc, [&](Index, Index state, Interval tokens) {
    const Index count = min(tokens.size(), history.columns() - done(state) - 1);
    for (Index i = 0; i < count; ++i) following(tokens.begin + i) = history(state, done(state) + 1 + i);
  });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def(
      "_gather_block_table(Tensor block_table, Tensor(a!) output, Tensor idx_mapping, Tensor num_blocks, "
      "SymInt num_reqs_padded) -> ()");
  m.def(
      "_compute_slot_mapping(Tensor block_table, Tensor(a!) slot_mapping, Tensor idx_mapping, Tensor query_start_loc, "
      "Tensor positions, SymInt block_size, bool mapping_enabled, SymInt pad_slot_id) -> ()");
  m.def(
      "_prepare_prefill_inputs(Tensor(a!) input_ids, Tensor(b!) next_prefill_tokens, Tensor idx_mapping, "
      "Tensor query_start_loc, Tensor all_token_ids, Tensor prefill_len, Tensor num_computed_tokens) -> ()");
  m.def(
      "_prepare_pos_seq_lens(Tensor idx_mapping, Tensor query_start_loc, Tensor num_computed_tokens, Tensor(a!) pos, "
      "Tensor(b!) seq_lens) -> ()");
  m.def(
      "_prepare_mrope_positions(Tensor(a!) positions, Tensor prefill_positions, Tensor prefill_delta, "
      "Tensor idx_mapping, Tensor query_start_loc, Tensor prefill_lens, Tensor num_computed_tokens) -> ()");
  m.def(
      "_combine_sampled_and_draft_tokens(Tensor(a!) input_ids, Tensor idx_mapping, Tensor last_sampled_tokens, "
      "Tensor query_start_loc, Tensor seq_lens, Tensor prefill_len, Tensor draft_tokens, Tensor cu_num_logits, "
      "SymInt num_logits, SymInt num_new_sampled_tokens) -> Tensor");
  m.def(
      "_advance_decode(Tensor idx_mapping, Tensor num_computed_tokens, Tensor last_sampled_tokens, "
      "Tensor(a!) input_ids, Tensor(b!) positions, Tensor(c!) seq_lens) -> ()");
  m.def(
      "_post_update(Tensor idx_mapping, Tensor(a!) num_computed_tokens, Tensor(b!) last_sampled_tokens, "
      "Tensor(c!)? output_bin_counts, Tensor sampled_tokens, Tensor num_sampled, Tensor num_rejected, "
      "Tensor? query_start_loc, Tensor(d!) all_token_ids, Tensor(e!) total_len) -> ()");
  m.def(
      "_get_prompt_logprobs_token_ids(SymInt num_tokens, Tensor query_start_loc, Tensor idx_mapping, "
      "Tensor num_computed_tokens, Tensor all_token_ids) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CPU, m) {
  m.impl("_gather_block_table", TORCH_BOX(&gather_block_table));
  m.impl("_compute_slot_mapping", TORCH_BOX(&compute_slot_mapping));
  m.impl("_prepare_prefill_inputs", TORCH_BOX(&prepare_prefill_inputs));
  m.impl("_prepare_pos_seq_lens", TORCH_BOX(&prepare_pos_seq_lens));
  m.impl("_prepare_mrope_positions", TORCH_BOX(&prepare_mrope_positions));
  m.impl("_combine_sampled_and_draft_tokens", TORCH_BOX(&combine_sampled_and_draft_tokens));
  m.impl("_advance_decode", TORCH_BOX(&advance_decode));
  m.impl("_post_update", TORCH_BOX(&post_update));
  m.impl("_get_prompt_logprobs_token_ids", TORCH_BOX(&get_prompt_logprobs_token_ids));
}

}  // namespace cpu_ops
