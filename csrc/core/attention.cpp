#include "core/attention.h"

#include <utility>

#include "core/attention_worker.h"
#include "core/tasks.h"

namespace cpu_ops {
namespace {

// Split blocks run in waves of this many spans for each worker, with a fold after each wave. That bounds the
// states in flight, whatever the length of a context.
constexpr Index kSpansPerWorker = 32;

struct SpanTask {
  Index block = 0;  // In AttentionPlan::split.
  Index span = 0;
  RowBlock part;
};

class Schedule {
 public:
  Schedule(const Context& context, const Attention& call)
      : context_(context), call_(call), kernels_(context.kernels(call.dtype)), plan_(plan_attention(context, call)) {
    Index split_rows = 0;
    for (const RowBlock& block : plan_.split) split_rows = max(split_rows, block.rows.size());
    state_floats_ = split_rows * AttentionWorker::state_stride(call);
    worker_bytes_ = scratch_bytes<AttentionWorker>(kernels_, call, plan_.max_rows);

    const Index states = std::ssize(plan_.split) + wave_size();
    Arena arena(
        context.workspace(plan_.workers * worker_bytes_ + states * state_floats_ * static_cast<Index>(sizeof(float))));
    workers_ = arena.take<std::byte>(plan_.workers * worker_bytes_);
    totals_ = arena.take<float>(std::ssize(plan_.split) * state_floats_);
    partials_ = arena.take<float>(wave_size() * state_floats_);
  }

  void run() {
    std::span<const RowBlock> whole = plan_.whole;
    std::vector<SpanTask> wave;
    for (Index b = 0; b < std::ssize(plan_.split); ++b) {
      const Interval spans = plan_.split[b].spans();
      for (Index span = spans.begin; span < spans.end; ++span) {
        wave.push_back({b, span, plan_.split[b].part(span)});
        if (std::ssize(wave) < wave_size()) continue;
        run_wave(std::exchange(whole, {}), wave);
        wave.clear();
      }
    }
    run_wave(whole, wave);
  }

 private:
  [[nodiscard]] Index wave_size() const { return plan_.workers * kSpansPerWorker; }

  [[nodiscard]] AttentionWorker worker(Index index, AttentionWorker::Following following = {}) const {
    Arena arena(workers_ + index * worker_bytes_);
    return {arena, kernels_, call_, plan_.max_rows, std::move(following)};
  }

  // Whole blocks go first, and the spans, which are short, fill the gaps at the end.
  void run_wave(std::span<const RowBlock> whole, std::span<const SpanTask> wave) const {
    const Index tasks = std::ssize(whole) + std::ssize(wave);
    const auto block_of = [&](Index task) -> const RowBlock* {
      if (task >= tasks) return nullptr;
      return task < std::ssize(whole) ? &whole[task] : &wave[task - std::ssize(whole)].part;
    };
    run_takers(context_, tasks, plan_.workers, [&](Taker& taker, Index index) {
      AttentionWorker self = worker(index, [&] { return block_of(taker.peek()); });
      for (Index task = 0; (task = taker.take()) < tasks;) {
        if (const Index slot = task - std::ssize(whole); slot < 0) {
          self.run_whole(whole[task]);
        } else {
          self.load(wave[slot].part);
          self.attend_span(wave[slot].part, wave[slot].span, partials_ + slot * state_floats_);
        }
      }
    });
    if (wave.empty()) return;
    const Index first = wave.front().block;
    run_queued(context_, wave.back().block - first + 1, plan_.workers,
               [&](Index task, Index index) { fold(worker(index), first + task, wave); });
  }

  void fold(const AttentionWorker& self, Index b, std::span<const SpanTask> wave) const {
    const RowBlock& block = plan_.split[b];
    float* const total = totals_ + b * state_floats_;
    for (Index slot = 0; slot < std::ssize(wave); ++slot) {
      if (wave[slot].block != b) continue;
      if (wave[slot].span == block.spans().begin) self.clear(block, total);
      self.merge(block, total, partials_ + slot * state_floats_);
      if (wave[slot].span == block.spans().end - 1) self.store(block, total);
    }
  }

  const Context& context_;
  const Attention& call_;
  const Kernels& kernels_;
  AttentionPlan plan_;
  Index state_floats_ = 0;
  Index worker_bytes_ = 0;
  std::byte* workers_ = nullptr;
  float* totals_ = nullptr;    // One block of states for each split block.
  float* partials_ = nullptr;  // One for each task of a wave.
};

}  // namespace

void attention(const Context& context, const Attention& call) { Schedule(context, call).run(); }

}  // namespace cpu_ops
