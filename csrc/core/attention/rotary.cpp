#include "core/attention/rotary.h"

#include <cmath>

#include "core/parallel/tasks.h"

namespace cpu_ops {
namespace {

class Rotator {
 public:
  Rotator(const Context& context, const KvCache& cache, const RotaryWrite& step)
      : kernels_(context.kernels(cache.dtype).rowwise),
        step_(step),
        head_size_(cache.shape.head_size),
        bytes_(element_bytes(cache.dtype)) {}

  // A row is one head of one token, and the rows are numbered as they lie in the output.
  void rotate_queries(Interval rows) const {
    for (Index row = rows.begin, count = 0; row < rows.end; row += count) {
      const Index token = row / step_.query_heads;
      const Index head = row % step_.query_heads;
      count = min(kPanel, min(rows.end - row, step_.query_heads - head));
      rotate({
          .x = {step_.queries.at(token, head, bytes_), step_.queries.head_stride},
          .cos = {step_.cos.data + token * step_.cos.stride, 0},
          .sin = {step_.sin.data + token * step_.sin.stride, 0},
          .norm_weight = step_.query_norm,
          .out = {step_.out + row * head_size_ * bytes_, head_size_},
          .rows = count,
      });
    }
  }

  // Rotates one head of at most kPanel tokens into `out`.
  Rows<const std::byte> rotate_keys(Interval tokens, Index head, std::byte* out) const {
    rotate({
        .x = {step_.keys.at(tokens.begin, head, bytes_), step_.keys.token_stride},
        .cos = {step_.cos.data + tokens.begin * step_.cos.stride, step_.cos.stride},
        .sin = {step_.sin.data + tokens.begin * step_.sin.stride, step_.sin.stride},
        .norm_weight = step_.key_norm,
        .out = {out, head_size_},
        .rows = tokens.size(),
    });
    return {out, head_size_};
  }

 private:
  // Completes a block of at most kPanel rows, and runs it.
  void rotate(RotaryBlock block) const {
    float factors[kPanel];
    if (block.norm_weight) {
      for (Index r = 0; r < block.rows; ++r) factors[r] = norm_factor(block.x.data + r * block.x.stride * bytes_);
      block.norm_factors = factors;
    }
    block.second_half = step_.second_half;
    block.head_size = head_size_;
    kernels_.rotate(block);
  }

  [[nodiscard]] float norm_factor(const std::byte* head) const {
    float squares[kMaxHeadSize];
    kernels_.square(head, head_size_, squares);
    float sums[kMaxNormLanes] = {};
    for (Index first = 0; first < head_size_; first += step_.norm_lanes) {
      for (Index lane = 0; lane < min(step_.norm_lanes, head_size_ - first); ++lane)
        sums[lane] += squares[first + lane];
    }
    for (Index half = step_.norm_lanes / 2; half > 0; half /= 2) {
      for (Index lane = 0; lane < half; ++lane) sums[lane] += sums[half + lane];
    }
    return 1 / std::sqrt(sums[0] / static_cast<float>(head_size_) + step_.norm_eps);
  }

  const RowwiseKernels& kernels_;
  const RotaryWrite& step_;
  Index head_size_;
  Index bytes_;
};

}  // namespace

void rotary_write(const Context& context, const KvCache& cache, const RotaryWrite& step) {
  check_slots(cache, step.slots);
  const Index tokens = std::ssize(step.slots);
  const Index query_rows = tokens * step.query_heads;

  // A query is written to consecutive addresses, and so costs much less than a key.
  constexpr Index kQueriesPerKey = 4;
  const Index elements = (tokens * cache.heads + query_rows / kQueriesPerKey) * cache.shape.head_size;
  const KvWriter writer(context, cache, step.slots, elements);
  const Rotator rotator(context, cache, step);

  // Each of the writer's tasks also takes an equal share of the queries.
  run_ranged(context, writer.tasks(), writer.workers(), [&](Index task, Index) {
    alignas(kCacheLine) std::byte keys[kPanel * kMaxHeadSize * sizeof(float)];
    writer.run(task, [&](Interval some, Index head) { return rotator.rotate_keys(some, head, keys); }, step.values);
    rotator.rotate_queries({query_rows * task / writer.tasks(), query_rows * (task + 1) / writer.tasks()});
  });
}

}  // namespace cpu_ops
