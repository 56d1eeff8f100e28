// The loops that one thread runs for a task of a linear layer: over blocks of K, over slices of B, and the epilogue.
// The weight's format does the arithmetic.
#pragma once

#include <optional>

#include "core/linear/prologue.h"
#include "core/linear/tiling.h"

namespace cpu_ops {

// One worker's buffers for A and C, and the format's scratch memory.
struct WorkerMemory {
  WorkerMemory(Arena& arena, const LinearLayer& layer, const Tiling& tiling);

  TaskState state;
};

// The memory of the slice with which a task starts.
Prefetch first_read_of(const LinearLayer& layer, const Tiling& tiling, Index task);

class LinearWorker {
 public:
  // `memory` has bytes_of<WorkerMemory>(). All arguments must outlive the worker.
  //
  // `shared_a` is null, or has shared_a_bytes() for every block of packed A. The workers that share it must each have
  // finished pack_shared_a() before any runs a task.
  LinearWorker(const Context& context, const LinearLayer& layer, const Tiling& tiling, const LinearBuffers& buffers,
               const RowScales& scales, std::byte* memory, std::byte* shared_a = nullptr);

  static Index shared_a_bytes(const LinearLayer& layer, const Tiling& tiling);

  void pack_shared_a(Part own);

  // If the task before had the same rows, and they are still in A, they are not packed again. Before its last slice it
  // calls next_read(), and prefetches that meanwhile.
  void run(Index task, FunctionRef<Prefetch()> next_read);

 private:
  // One call of Weight::multiply, and the column of C at which its result goes.
  struct Step {
    const Weight* weight = nullptr;
    Slice slice;
    Index c_column = 0;
  };

  void start_rows(Index row_task);
  void enqueue_slices(const Projection& projection, Interval panels, Interval block, Index c_column);
  void enqueue(const Step& next);
  void execute(const Step& step, const Prefetch& next);
  void pack_a(Index block_begin);
  void point_at_shared_a(Index block_begin);

  // The task's rows of a matrix, from `column` on.
  template <class Byte>
  [[nodiscard]] Rows<Byte> part_of(Rows<Byte> matrix, Index column) const {
    if (matrix.data) matrix.data += (rows_.begin * matrix.stride + column) * bytes_;
    return matrix;
  }

  const RowwiseKernels& rowwise_;
  Index bytes_;  // Of an element of x.
  const LinearLayer& layer_;
  const Tiling& tiling_;
  const LinearBuffers& buffers_;
  const RowScales& scales_;
  std::byte* shared_a_;
  TaskState state_;
  Index row_task_ = -1;
  Interval rows_;
  Index block_in_a_ = -1;  // The value of K at which the block in A starts, or -1 if A holds nothing of these rows.
  std::optional<Step> pending_;
};

}  // namespace cpu_ops
