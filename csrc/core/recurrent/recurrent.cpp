#include "core/recurrent/recurrent.h"

#include <algorithm>

#include "core/parallel/tasks.h"

namespace cpu_ops {
namespace {

// A task of the convolution has at most this many channels, so that its rows of x and of the weight stay in L1.
constexpr Index kChannelsPerTask = 1024;

// About 5 microseconds of work each.
constexpr Index kConvElementsPerWorker = 1 << 12;
constexpr Index kStateElementsPerWorker = 1 << 15;

// Calls run(request, part) for each part of each request that has tokens. In decode all tasks cost the
// same, and each worker streams through a range of states. Otherwise a prompt's tasks would all fall into one range.
template <class Run>
void for_each_part(const Context& context, const RecurrentBatch& batch, Index parts, Index workers, const Run& run) {
  const auto run_task = [&](Index task, Index) {
    if (batch.tokens_of(task / parts).size() > 0) run(task / parts, task % parts);
  };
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
  const Index parts = max(ceil_div(channels, kChannelsPerTask), ceil_div(workers, max(1, batch.requests())));
  const Index part_channels = round_up(ceil_div(channels, parts), kHardwareLine / bytes);

  for_each_part(context, batch, parts, workers, [&](Index request, Index part) {
    const Index first = part * part_channels;
    if (first >= channels) return;
    const Interval tokens = batch.tokens_of(request);
    const ConvBlock block = {
        .x = {layer.x.data + (tokens.begin * layer.x.stride + first) * bytes, layer.x.stride},
        .weight = {layer.weight + first * bytes, channels},
        .bias = layer.bias ? layer.bias + first * bytes : nullptr,
        .state = {layer.state.data + (batch.pages[request] * layer.state.stride + first) * bytes, channels},
        .out = {layer.out + (tokens.begin * channels + first) * bytes, channels},
        .tokens = tokens.size(),
        .channels = min(part_channels, channels - first),
        .width = layer.width,
        .silu = layer.silu,
    };
    for (Index row = 0; batch.starts_now(request) && row < layer.width - 1; ++row) {
      std::fill_n(block.state.data + row * channels * bytes, block.channels * bytes, std::byte{0});
    }
    context.kernels(layer.dtype).recurrent.convolve(block);
  });
  batch.clear_padding(layer.out, channels * bytes);
}

void scan(const Context& context, const Scan& layer, const RecurrentBatch& batch) {
  batch.check(name_of(layer.rule));
  const Index bytes = element_bytes(layer.dtype);
  const Index head_floats = layer.key_size * layer.value_size;
  const Heads<std::byte> out = {layer.out, layer.heads * layer.value_size, layer.value_size};
  const Index workers = workers_for(context, batch.tokens * layer.heads * head_floats, kStateElementsPerWorker);
  const auto state_of = [&](Index request, Index head) {
    return layer.state.data + batch.pages[request] * layer.state.stride + head * head_floats;
  };

  for_each_part(context, batch, layer.heads, workers, [&](Index request, Index head) {
    const Interval tokens = batch.tokens_of(request);
    const auto rows = [&](const Heads<const std::byte>& heads, Index index) -> Rows<const std::byte> {
      return {heads.at(tokens.begin, index, bytes), heads.token_stride};
    };
    const Index key_head = head / (layer.heads / layer.key_heads);
    float* const state = state_of(request, head);
    if (batch.starts_now(request)) std::fill_n(state, head_floats, 0.0F);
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
  });
  batch.clear_padding(layer.out, out.token_stride * bytes);
}

}  // namespace cpu_ops
