// The interface of a weight format. Each format derives a class from Weight, and no other code knows which formats
// exist: the planner asks a weight how it wants to be cut up, and the GEMM's loops hand it one slice at a time.
//
// docs/internals/gemm.md draws those loops.
#pragma once

#include <memory>
#include <span>

#include "core/context.h"

namespace cpu_ops {

// A weight is [N, K], as in torch.nn.Linear. In the GEMM it is B, transposed: its rows are the columns of B and of C.
struct WeightShape {
  Dtype dtype = Dtype::kFloat32;  // Of the activations that it is multiplied with.
  Index n = 0;
  Index k = 0;

  bool operator==(const WeightShape&) const = default;
  [[nodiscard]] Index panels() const { return ceil_div(n, kPanel); }
};

// What the planner has to know about a weight before it cuts the output into tasks.
struct WeightTraits {
  Index a_bytes = 0;                      // The size of one element of packed A.
  Index (*nr_panels)(Index m) = nullptr;  // The width of the microkernel for `m` rows.
  Index k_multiple = 32;                  // Slices start at multiples of this value of K.

  // If above 1, the format stores this many panels interleaved, as a band, and a slice never crosses a band's edge.
  Index band_panels = 1;

  bool quantizes_a = false;   // A is rounded to int8, so each row needs a scale and a zero point first.
  bool packs_b = false;       // Every task packs B again, so tasks should have as many rows as they can.
  bool runs_along_n = false;  // Memory is contiguous along N, so a task should cover all of its N before K advances.

  // Packing A costs much more than reading it, and the scratch memory holds nothing but what pack_a() leaves there.
  bool can_share_a = false;

  // Tasks should have Tuning::wide_nc_panels. This is the only trait that may depend on M.
  bool prefers_wide_tasks = false;
};

// The block sizes of one GEMM. None of them changes a bit of the result.
struct Blocking {
  Index mc = 0;         // The most rows that a task has.
  Index nc_panels = 0;  // The most panels that a task has.
  Index kc = 0;         // How much of K is packed into A at a time. A multiple of slice_k.
  Index slice_panels = 0;
  Index slice_k = 0;
  Index c_stride = 0;     // Of a worker's buffer for C.
  bool in_place = false;  // For a format that usually packs B first: skip that, and read B directly.
  bool prefetch = true;   // Each slice prefetches the next.
};

// The part of B that one kernel call multiplies.
struct Slice {
  Interval panels;
  Interval k;
};

// How a row of activations is rounded to int8: round(x / scale) + zero_point.
struct RowQuantization {
  float scale = 1;
  std::int32_t zero_point = 0;
};

// A worker's buffers, and the task that it is running.
struct TaskState {
  const Blocking* blocking = nullptr;
  Index m = 0;                                  // The task's rows.
  Rows<std::byte> a;                            // [mc, kc]
  Rows<float> c;                                // [mc, c_stride]
  std::byte* scratch = nullptr;                 // Weight::scratch_bytes() that the format may use as it likes.
  const float* a_scales = nullptr;              // [m], if the format quantises A.
  const std::int32_t* a_zero_points = nullptr;  // [m], likewise.
  Part rows_to_pack;                            // All of them, unless A is shared.
};

// A view of a weight's memory, which must outlive it. It is immutable, so any number of threads and plans may share it.
class Weight {
 public:
  Weight(const Weight&) = delete;
  Weight& operator=(const Weight&) = delete;
  virtual ~Weight() = default;

  [[nodiscard]] const WeightShape& shape() const { return shape_; }

  // For error messages, as in "weight is compressed".
  [[nodiscard]] virtual const char* format_name() const = 0;

  // Planning. The defaults suit any format that multiplies with the float GEMM.

  [[nodiscard]] virtual WeightTraits traits(const Context& context, Index m) const;

  // Sets slice_k to the most that a slice should have, which the planner lowers to make all slices equal. It may also
  // change slice_panels, in_place and prefetch. On entry, slice_panels is NR or a band, and kc is the most that fits in
  // L2.
  virtual void choose_slices(const Context& context, Index m, Blocking& blocking) const = 0;

  // For each worker. It must not decrease as a block size grows.
  [[nodiscard]] virtual Index scratch_bytes(const Blocking& /*blocking*/) const { return 0; }

  // Whether this weight and `other` can be the gate and up weights of one GEMM, which share A and a Blocking. It is
  // called in both directions, and both must return true. Their traits may then differ only in band_panels.
  [[nodiscard]] virtual bool pairs_with(const Weight& /*other*/) const { return true; }

  // Running. These are called from worker threads, and must neither allocate nor throw.

  // Only for a format that quantises A. It is the row after `norm` that will be rounded.
  [[nodiscard]] virtual RowQuantization choose_quantization(const std::byte* /*row*/, const Norm& /*norm*/) const {
    return {};
  }

  // Fills task.a from x[task.m, k], after any norm.
  virtual void pack_a(const TaskState& task, Rows<const std::byte> x, Index k, const Norm& norm) const;

  // The bytes that a slice occupies, so that they can be prefetched.
  [[nodiscard]] virtual Prefetch memory_of(const Slice& slice) const = 0;

  // Runs `gemm`, whose every member but `b` is set, with the slice as B.
  virtual void multiply(const TaskState& task, const Slice& slice, Gemm gemm) const = 0;

  // out[i] = weight[rows[i]], for embedding look-ups and for saving. By default this is refused.
  virtual void unpack_rows(const Context& context, std::span<const Index> rows, std::byte* out) const;

 protected:
  Weight(const Context& context, const WeightShape& shape)
      : shape_(shape), gemm_(context.kernels(shape.dtype).gemm), bytes_(element_bytes(shape.dtype)) {}

  // How many values of K fit in `bytes`, for `panels` panels of float weights.
  [[nodiscard]] Index k_that_fills(Index bytes, Index panels) const { return bytes / (panels * kPanel * bytes_); }

  // For a format that converts each slice to float panels: where in the scratch memory those go, and their size.
  [[nodiscard]] Rows<std::byte> scratch_panels(const TaskState& task) const;
  [[nodiscard]] Index scratch_panels_bytes(const Blocking& blocking) const;

  WeightShape shape_;
  const GemmKernels& gemm_;
  Index bytes_;  // Of an element of shape_.dtype.
};

// Each format NAME defines NAME::open. It returns null if the bytes have another format's header, and throws an error
// that names `op` if they are damaged. `dtype` is that of the activations, for formats that can be multiplied with any.
using OpenWeight = std::unique_ptr<Weight>(const Context& context, const char* op, std::span<const std::byte> bytes,
                                           Dtype dtype);

#define CPU_OPS_FORMAT(name) \
  namespace name {           \
  OpenWeight open;           \
  }
#include "formats.inc"
#undef CPU_OPS_FORMAT

// Opens packed bytes of any format, or refuses them.
OpenWeight open_weight;

}  // namespace cpu_ops
