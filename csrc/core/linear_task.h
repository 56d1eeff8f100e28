// Runs tasks of a linear layer: their walk over the weight, and their epilogue. A subclass does the arithmetic.
#pragma once

#include <optional>

#include "core/linear_plan.h"

namespace cpu_ops {

// What a pass over whole rows of x has found, for each of them.
struct RowFacts {
  float* norm_scales = nullptr;
  float* input_scales = nullptr;  // These two are for int8 inputs.
  std::int32_t* input_zero_points = nullptr;
};

class LinearTask {
 public:
  // Scratch memory comes from `arena`. Its strides are odd multiples of a cache line, so that rows fall into different
  // cache sets.
  LinearTask(Arena& arena, const Context& context, const Linear& call, const LinearPlan& plan, const RowFacts& facts);
  LinearTask(const LinearTask&) = delete;
  LinearTask& operator=(const LinearTask&) = delete;
  virtual ~LinearTask() = default;

  // Rows of x that are still staged from the task before are used again.
  void run(Index task);

 protected:
  // A rectangle of a weight, and where its sums go.
  struct Slice {
    const Weight* weight = nullptr;
    Interval panels;
    Interval depth;
    Index sums_column = 0;
  };

  [[nodiscard]] virtual Prefetch memory_of(const Slice& slice) const = 0;

  // Makes left_ the task's rows of x at these depths.
  virtual void stage(Interval block);

  // The slice starts `into_block` depths into left_.
  virtual void multiply(const Slice& slice, Index into_block, Prefetch next) = 0;

  // The task's rows of a matrix, from `column` on.
  template <class Byte>
  [[nodiscard]] Rows<Byte> corner(Rows<Byte> matrix, Index column) const {
    if (matrix.data) matrix.data += (rows_.begin * matrix.stride + column) * bytes_;
    return matrix;
  }

  [[nodiscard]] Scaling norm_from(Index depth) const;

  const LinearKernels& kernels_;
  Index bytes_;
  const Linear& call_;
  const LinearPlan& plan_;
  const RowFacts& facts_;
  Rows<float> sums_;
  Rows<std::byte> left_;
  Interval rows_;

 private:
  void sweep(const Weight& weight, Interval panels, Interval block, Index sums_column);
  void enqueue(const Slice& next);

  Index staged_ = -1;  // Where the block in left_ starts.
  std::optional<Slice> pending_;
};

}  // namespace cpu_ops
