#include "core/moe/moe.h"

#include <cstring>

#include "core/moe/sorting.h"

namespace cpu_ops {
namespace {

constexpr const char* kOp = "moe";

StackedLayer gate_up_of(const Context& context, const MoeLayer& layer) {
  return checked_stack(context, kOp, "gate_up", layer.gate_up, layer.experts,
                       {layer.dtype, layer.gate_up_rows(), layer.hidden_size},
                       {.activation = layer.activation, .gated = layer.is_gated()});
}

StackedLayer down_of(const Context& context, const MoeLayer& layer) {
  return checked_stack(context, kOp, "down", layer.down, layer.experts,
                       {layer.dtype, layer.hidden_size, layer.intermediate_size}, {});
}

Index batch_tokens_for(const Context& context, const MoeLayer& layer, Index tokens) {
  return min(tokens, ceil_div(context.tuning->moe_rows_per_expert * max(1, layer.experts), max(1, layer.top_k)));
}

}  // namespace

void check_weights(const Context& context, const MoeLayer& layer) {
  gate_up_of(context, layer);
  down_of(context, layer);
}

// A row is one token at one of its experts. The rows of `hidden` and `intermediate` are sorted by expert.
struct MoePlan::Workspace {
  Workspace(Arena& arena, const MoePlan& plan) : by_expert(arena, plan.layer_.experts) {
    const MoeLayer& layer = plan.layer_;
    const Index rows = plan.batch_tokens_ * layer.top_k;
    row_of = arena.take<std::byte*>(rows);
    hidden = arena.take<std::byte>(rows * layer.hidden_size * element_bytes(layer.dtype));
    intermediate = arena.take<std::byte>(rows * layer.intermediate_size * element_bytes(layer.dtype));
    gemm = arena.take<std::byte>(max(plan.gate_up_.workspace_bytes(), plan.down_.workspace_bytes()));
  }

  ExpertSort by_expert;
  std::byte** row_of;  // For each entry of `ids`, its row in `hidden`, or null if it is skipped.
  std::byte* hidden;   // First the experts' inputs, and later their outputs.
  std::byte* intermediate;
  std::byte* gemm;
};

MoePlan::MoePlan(const Context& context, const MoeLayer& layer, Index tokens)
    : context_(context),
      layer_(layer),
      tokens_(tokens),
      batch_tokens_(batch_tokens_for(context, layer, tokens)),
      gate_up_(context, gate_up_of(context, layer), batch_tokens_ * layer.top_k),
      down_(context, down_of(context, layer), batch_tokens_ * layer.top_k),
      workspace_bytes_(bytes_of<Workspace>(*this)) {}

void MoePlan::run(const MoeBuffers& buffers, std::byte* workspace) const {
  check_ids(kOp, std::span(buffers.ids, tokens_ * layer_.top_k), layer_.top_k, layer_.experts);
  if (tokens_ == 0 || layer_.hidden_size == 0) return;
  Arena arena(workspace);
  const Workspace memory(arena, *this);
  const Index batches = ceil_div(tokens_, batch_tokens_);
  for (Index i = 0; i < batches; ++i) run_batch(buffers, {tokens_ * i / batches, tokens_ * (i + 1) / batches}, memory);
}

void MoePlan::run_batch(const MoeBuffers& buffers, Interval tokens, const Workspace& memory) const {
  const Index top_k = layer_.top_k;
  const Index bytes = element_bytes(layer_.dtype);
  const Index row_bytes = layer_.hidden_size * bytes;

  const std::span ids(buffers.ids + tokens.begin * top_k, tokens.size() * top_k);
  const std::span row_starts = memory.by_expert.sort(
      ids, [&](Index i, Index row) { memory.row_of[i] = row >= 0 ? memory.hidden + row * row_bytes : nullptr; });

  // Calls visit(token, rows), where `rows` are the token's entries of row_of.
  const auto for_each_token = [&](const auto& visit) {
    copy_in_parallel(context_, tokens.size(), top_k * layer_.hidden_size,
                     [&](Index i) { visit(tokens.begin + i, memory.row_of + i * top_k); });
  };

  for_each_token([&](Index token, std::byte* const* rows) {
    for (std::byte* const row : std::span(rows, top_k)) {
      if (row) std::memcpy(row, buffers.x.data + token * buffers.x.stride * bytes, row_bytes);
    }
  });
  gate_up_.run(row_starts, memory.hidden, memory.intermediate, memory.gemm);
  down_.run(row_starts, memory.intermediate, memory.hidden, memory.gemm);
  const auto weighted_sum = context_.kernels(layer_.dtype).rowwise.weighted_sum;
  for_each_token([&](Index token, std::byte* const* rows) {
    weighted_sum(rows, buffers.weights + token * top_k, top_k, layer_.hidden_size, buffers.out + token * row_bytes);
  });
}

void moe(const Context& context, const MoeLayer& layer, Index tokens, const MoeBuffers& buffers) {
  const MoePlan plan(context, layer, tokens);
  plan.run(buffers, context.workspace(plan.workspace_bytes()));
}

}  // namespace cpu_ops
