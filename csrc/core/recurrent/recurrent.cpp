#include "core/recurrent/recurrent.h"

#include <algorithm>
#include <utility>

#include "core/parallel/tasks.h"

namespace cpu_ops {
namespace {

// A task of the convolution has at most this many channels, so that its rows of x and of the weight stay in L1.
constexpr Index kChannelsPerTask = 1024;

// About 5 microseconds of work each.
constexpr Index kConvElementsPerWorker = 1 << 12;
constexpr Index kStateElementsPerWorker = 1 << 15;

// Some rows of a page: the state of one task.
struct StatePart {
  std::byte* data;
  Index rows;
  Index row_bytes;
  Index stride;  // In bytes.
};

// Calls run(tokens, part, state) for each part of each request that has tokens, and then again for its drafts. The
// state is state_of(request, part), which spans at most `part_bytes`, or for drafts a copy with the same stride.
template <class StateOf, class Run>
void for_each_part(const Context& context, const RecurrentBatch& batch, Index parts, Index workers, Index part_bytes,
                   const StateOf& state_of, const Run& run) {
  const Index copy_bytes = round_up(part_bytes, kHardwareLine);
  std::byte* const copies = batch.drafts.empty() ? nullptr : context.workspace(workers * copy_bytes);
  const auto run_task = [&](Index task, Index worker) {
    const auto [request, part] = std::pair(task / parts, task % parts);
    const Interval tokens = batch.tokens_of(request);
    const Interval drafts = batch.drafts_of(request);
    if (tokens.size() == 0) return;
    const StatePart state = state_of(request, part);
    for (Index row = 0; batch.starts_now(request) && row < state.rows; ++row) {
      std::fill_n(state.data + row * state.stride, state.row_bytes, std::byte{0});
    }
    if (tokens.begin < drafts.begin) run(Interval{tokens.begin, drafts.begin}, part, state.data);
    if (drafts.size() == 0) return;
    std::byte* const copy = copies + worker * copy_bytes;
    for (Index at = 0; at < state.rows * state.stride; at += state.stride) {
      std::copy_n(state.data + at, state.row_bytes, copy + at);
    }
    run(drafts, part, copy);
  };
  // In decode all tasks cost the same, and each worker streams through a range of states. Otherwise a prompt's tasks
  // would all fall into one range.
  if (batch.query_start_loc.back() == batch.requests() || batch.requests() == 1) {
    run_ranged(context, batch.requests() * parts, workers, run_task);
  } else {
    run_queued(context, batch.requests() * parts, workers, run_task);
  }
}

}  // namespace

void causal_conv(const Context& context, const CausalConv& layer, const RecurrentBatch& batch) {
  batch.check("causal_conv");
  const Index bytes = element_bytes(layer.dtype);
  const Index channels = layer.channels;
  const Index workers = workers_for(context, batch.tokens * channels, kConvElementsPerWorker);
  const Index wanted = max(ceil_div(channels, kChannelsPerTask), ceil_div(workers, max(1, batch.requests())));
  const Index part_channels = round_up(max(1, ceil_div(channels, wanted)), kHardwareLine / bytes);
  const auto channels_of = [&](Index part) { return min(part_channels, channels - part * part_channels); };

  const auto state_of = [&](Index request, Index part) -> StatePart {
    std::byte* const data =
        layer.state.data + (batch.pages[request] * layer.state.stride + part * part_channels) * bytes;
    return {data, layer.width - 1, channels_of(part) * bytes, channels * bytes};
  };
  const auto run = [&](Interval tokens, Index part, std::byte* state) {
    const Index first = part * part_channels;
    context.kernels(layer.dtype)
        .recurrent.convolve({
            .x = {layer.x.data + (tokens.begin * layer.x.stride + first) * bytes, layer.x.stride},
            .weight = {layer.weight + first * bytes, channels},
            .bias = layer.bias ? layer.bias + first * bytes : nullptr,
            .state = {state, channels},
            .out = {layer.out + (tokens.begin * channels + first) * bytes, channels},
            .tokens = tokens.size(),
            .channels = channels_of(part),
            .width = layer.width,
            .silu = layer.silu,
        });
  };
  const Index page_bytes = (layer.width - 1) * channels * bytes;
  for_each_part(context, batch, ceil_div(channels, part_channels), workers, page_bytes, state_of, run);
  batch.clear_padding(layer.out, channels * bytes);
}

void scan(const Context& context, const Scan& layer, const RecurrentBatch& batch) {
  batch.check(name_of(layer.rule));
  const Index bytes = element_bytes(layer.dtype);
  const Index head_floats = layer.key_size * layer.value_size;
  const Heads<std::byte> out = {layer.out, layer.heads * layer.value_size, layer.value_size};
  const Index workers = workers_for(context, batch.tokens * layer.heads * head_floats, kStateElementsPerWorker);
  const Index head_bytes = head_floats * Index{sizeof(float)};

  const auto state_of = [&](Index request, Index head) -> StatePart {
    float* const data = layer.state.data + batch.pages[request] * layer.state.stride + head * head_floats;
    return {reinterpret_cast<std::byte*>(data), 1, head_bytes, head_bytes};
  };
  const auto run = [&](Interval tokens, Index head, std::byte* state_bytes) {
    const auto rows = [&](const Heads<const std::byte>& heads, Index index) -> Rows<const std::byte> {
      return {heads.at(tokens.begin, index, bytes), heads.token_stride};
    };
    const Index key_head = head / (layer.heads / layer.key_heads);
    auto* const state = reinterpret_cast<float*>(state_bytes);
    context.kernels(layer.dtype)
        .recurrent.scan[static_cast<int>(layer.rule)]({
            .queries = rows(layer.queries, key_head),
            .keys = rows(layer.keys, key_head),
            .values = rows(layer.values, head),
            .times = rows(layer.times, head),
            .betas = rows(layer.betas, head),
            .time_bias = layer.time_biases[head],
            .decay_rate = layer.decay_rates[head],
            .skip = layer.skips ? layer.skips[head] : 0,
            .beta_scale = layer.beta_scale,
            .state = state,
            .next_state = head + 1 < layer.heads ? state + head_floats : state,
            .out = {out.at(tokens.begin, head, bytes), out.token_stride},
            .tokens = tokens.size(),
            .key_size = layer.key_size,
            .value_size = layer.value_size,
        });
  };
  for_each_part(context, batch, layer.heads, workers, head_bytes, state_of, run);
  batch.clear_padding(layer.out, out.token_stride * bytes);
}

}  // namespace cpu_ops
