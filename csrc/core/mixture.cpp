#include "core/mixture.h"

#include <cstring>
#include <numeric>
#include <vector>

#include "core/error.h"
#include "core/tasks.h"

namespace cpu_ops {
namespace {

// Every wave of tokens reads the weights again, which this many rows for each expert repay.
constexpr Index kWaveRows = 256;

constexpr Index kElementsPerWorker = 1 << 15;

Index wave_tokens(const Mixture& call) {
  return min(call.tokens, ceil_div(kWaveRows * max(1, call.experts), max(1, call.choices)));
}

Linear layer_of(const Experts& all, Index expert, Index element_bytes) {
  Linear layer = {.shape = all.shape, .weight = all.weight};
  Weight& weight = layer.weight;
  const Index panel = expert * ceil_div(all.shape.columns, kPanel);
  if (weight.quantized) {
    weight.quantized->panels += panel * weight.quantized->layout.panel_bytes;
  } else if (weight.compressed) {
    weight.compressed->bands.data += panel / kBandPanels * weight.compressed->bands.stride;
    weight.compressed->first_miss += panel / kBandPanels;
  } else {
    weight.panels.data += panel * weight.panels.stride * element_bytes;
  }
  if (weight.bias) weight.bias += expert * all.shape.columns * element_bytes;
  return layer;
}

// Some tokens, with a row for each of their choices. The rows are sorted by expert.
class Wave {
 public:
  Wave(const Context& context, const Mixture& call, Interval tokens, std::byte* scratch)
      : context_(context),
        call_(call),
        tokens_(tokens),
        bytes_(context.kernels(call.down.shape.dtype).element_bytes),
        width_(call.down.shape.columns),
        starts_(call.experts + 1),
        rows_(tokens.size() * call.choices),
        inner_(scratch + std::ssize(rows_) * width_ * bytes_),
        outer_(scratch) {
    const std::span ids(call.ids + tokens.begin * call.choices, rows_.size());
    for (const std::int32_t id : ids) starts_[id + 1] += id >= 0;
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    std::vector<Index> next = starts_;
    for (Index i = 0; i < std::ssize(ids); ++i) {
      if (ids[i] >= 0) rows_[i] = outer_ + next[ids[i]]++ * width_ * bytes_;
    }
  }

  void run() const {
    for_each_token([&](Index token, std::byte* const* rows) {
      for (std::byte* const row : std::span(rows, call_.choices)) {
        if (row) std::memcpy(row, call_.x.data + token * call_.x.stride * bytes_, width_ * bytes_);
      }
    });
    apply(call_.gate_up, outer_, inner_, true);
    apply(call_.down, inner_, outer_, false);
    const auto blend = context_.kernels(call_.down.shape.dtype).linear.blend;
    for_each_token([&](Index token, std::byte* const* rows) {
      blend(rows, call_.weights + token * call_.choices, call_.choices, width_, call_.out + token * width_ * bytes_);
    });
  }

 private:
  template <class Visit>
  void for_each_token(const Visit& visit) const {
    run_ranged(context_, tokens_.size(), workers_for(context_, std::ssize(rows_) * width_, kElementsPerWorker),
               [&](Index i, Index) { visit(tokens_.begin + i, rows_.data() + i * call_.choices); });
  }

  void apply(const Experts& experts, const std::byte* in, std::byte* out, bool gated) const {
    std::vector<Linear> layers;
    for (Index e = 0; e < call_.experts; ++e) {
      if (starts_[e] == starts_[e + 1]) continue;
      Linear& layer = layers.emplace_back(layer_of(experts, e, bytes_));
      layer.rows = starts_[e + 1] - starts_[e];
      layer.gated = gated;
      if (gated) layer.activation = call_.activation;
      layer.x = {in + starts_[e] * layer.shape.depth * bytes_, layer.shape.depth};
      layer.out = {out + starts_[e] * layer.out_columns() * bytes_, layer.out_columns()};
    }
    linear_group(context_, layers);
  }

  const Context& context_;
  const Mixture& call_;
  Interval tokens_;
  Index bytes_;
  Index width_;
  std::vector<Index> starts_;     // Of each expert's rows.
  std::vector<std::byte*> rows_;  // Of each choice, in outer_; null if it is skipped.
  std::byte* inner_;
  std::byte* outer_;  // Holds the experts' inputs, and then their outputs.
};

}  // namespace

Index mixture_scratch_bytes(const Context& context, const Mixture& call) {
  const auto [dtype, outer, inner] = call.down.shape;
  return wave_tokens(call) * call.choices * (outer + inner) * context.kernels(dtype).element_bytes;
}

void mixture(const Context& context, const Mixture& call, std::byte* scratch) {
  for (Index i = 0; i < call.tokens * call.choices; ++i) {
    if (call.ids[i] < -1 || call.ids[i] >= call.experts) {
      refuse("moe", "ids[", i / call.choices, ", ", i % call.choices, "] is ", call.ids[i], ", but there are ",
             call.experts, " experts");
    }
  }
  if (call.tokens == 0 || call.down.shape.columns == 0) return;
  const Index waves = ceil_div(call.tokens, wave_tokens(call));
  for (Index w = 0; w < waves; ++w) {
    Wave(context, call, {call.tokens * w / waves, call.tokens * (w + 1) / waves}, scratch).run();
  }
}

}  // namespace cpu_ops
