#include "core/weights/plain.h"

#include "contract/formats/plain.h"

namespace cpu_ops::plain {
namespace {

// Packs each slice into scratch memory and runs the ordinary GEMM on that, unless there are too few rows to repay the
// packing. Either way the sums are in the order of a packed weight's, so the bits are the same.
class PlainWeight final : public Weight {
 public:
  PlainWeight(const Context& context, const WeightShape& shape, const Matrix& matrix)
      : Weight(context, shape),
        matrix_(matrix),
        in_place_(context.isa->formats.plain->in_place[static_cast<int>(shape.dtype)]) {}

  [[nodiscard]] const char* format_name() const override { return "plain"; }

  [[nodiscard]] WeightTraits traits(const Context& context, Index m) const override {
    WeightTraits traits = Weight::traits(context, m);
    traits.packs_b = true;
    traits.runs_along_n = matrix_.column_stride > 1;
    // A task reads a short run of every row of a [K, N] weight, which reaches only 60% to 80% of the bandwidth. Wider
    // tasks make the runs longer. Giving each thread whole rows instead would split the sums, and change their bits.
    traits.prefers_wide_tasks = reads_transposed_in_place(context, m);
    return traits;
  }

  void choose_slices(const Context& context, Index m, Blocking& blocking) const override {
    const Tuning& tuning = *context.tuning;
    if (reads_transposed_in_place(context, m)) {
      blocking.in_place = true;
      blocking.slice_panels = blocking.nc_panels;
      blocking.slice_k = tuning.transposed_slice_k;
    } else if (!is_row_major()) {
      // Eight panels make each run of memory at least four cache lines long.
      blocking.slice_panels = min(blocking.nc_panels, round_up(8, blocking.slice_panels));
      blocking.slice_k = tuning.transposed_slice_k;
    } else if (blocking.mc <= in_place_.max_transposing_rows) {
      blocking.in_place = true;
      blocking.slice_panels = 1;
      blocking.slice_k = k_that_fills(share_of(context.caches.l2, tuning.in_place_slice_l2), 1);
    } else {
      const Index bytes = share_of(context.caches.l1, tuning.plain_slice_l1);
      blocking.slice_k = max(256, k_that_fills(bytes, blocking.slice_panels));
    }
  }

  [[nodiscard]] Index scratch_bytes(const Blocking& blocking) const override { return scratch_panels_bytes(blocking); }

  // The choice of kernel depends on the strides.
  [[nodiscard]] bool pairs_with(const Weight& other) const override {
    const auto* const plain = dynamic_cast<const PlainWeight*>(&other);
    return plain && plain->matrix_.row_stride == matrix_.row_stride &&
           plain->matrix_.column_stride == matrix_.column_stride;
  }

  [[nodiscard]] Prefetch memory_of(const Slice& slice) const override {
    const std::byte* const first = matrix_of(slice).data;
    return is_row_major() ? Prefetch{first, slice.k.size() * bytes_, n_of(slice), matrix_.row_stride * bytes_}
                          : Prefetch{first, n_of(slice) * bytes_, slice.k.size(), matrix_.column_stride * bytes_};
  }

  void multiply(const TaskState& task, const Slice& slice, Gemm gemm) const override {
    if (task.blocking->in_place && n_of(slice) % kPanel == 0 && gemm.k % kInPlaceKStep == 0) {
      return in_place_.multiply(gemm, matrix_of(slice));
    }
    // Packing takes about as long as multiplying three rows, so it does that share of the prefetching.
    Prefetch while_packing = gemm.next;
    while_packing.rows = gemm.next.rows * 3 / (3 + gemm.m);
    gemm.next.rows -= while_packing.rows;
    if (gemm.next.data) gemm.next.data += while_packing.rows * gemm.next.stride_bytes;

    const Rows<std::byte> panels = scratch_panels(task);
    gemm_.pack_b(matrix_of(slice), n_of(slice), gemm.k, panels, while_packing);
    gemm.b = {panels.data, panels.stride};
    gemm_.multiply(gemm);
  }

 private:
  [[nodiscard]] bool is_row_major() const { return matrix_.column_stride == 1; }

  [[nodiscard]] bool reads_transposed_in_place(const Context& context, Index m) const {
    const bool is_transposed = !is_row_major() && matrix_.row_stride == 1;
    return is_transposed && in_place_.multiply && m <= context.tuning->transposed_in_place_rows;
  }

  // The last panel of the weight may be only partly filled.
  [[nodiscard]] Index n_of(const Slice& slice) const {
    return min(slice.panels.end * kPanel, shape_.n) - slice.panels.begin * kPanel;
  }

  [[nodiscard]] Matrix matrix_of(const Slice& slice) const {
    Matrix part = matrix_;
    part.data += (slice.panels.begin * kPanel * part.row_stride + slice.k.begin * part.column_stride) * bytes_;
    return part;
  }

  Matrix matrix_;
  InPlaceKernel in_place_;
};

}  // namespace

std::unique_ptr<Weight> view(const Context& context, const WeightShape& shape, const Matrix& matrix) {
  return std::make_unique<PlainWeight>(context, shape, matrix);
}

// A plain weight has no header, so no packed bytes are in this format.
std::unique_ptr<Weight> open(const Context& /*context*/, const char* /*op*/, std::span<const std::byte> /*bytes*/,
                             Dtype /*dtype*/) {
  return nullptr;
}

}  // namespace cpu_ops::plain
