// The base of the weights that the grouped GEMM multiplies. See contract/formats/grouped.h.
#pragma once

#include "contract/formats/grouped.h"
#include "core/weights/weight.h"

namespace cpu_ops::grouped {

class GemmWeight : public Weight {
 public:
  [[nodiscard]] WeightTraits traits(const Context& context, Index m) const override;
  void choose_slices(const Context& context, Index m, Blocking& blocking) const override;
  [[nodiscard]] bool pairs_with(const Weight& other) const override;
  void pack_a(const TaskState& task, Rows<const std::byte> x, Index k, const Scaling& scaling) const override;
  void multiply(const TaskState& task, const Slice& slice, Gemm gemm) const override;

 protected:
  // `panels.layout` must live as long as the weight.
  GemmWeight(const Context& context, const WeightShape& shape, Codes codes, bool int8_inputs, const Panels& panels);

  [[nodiscard]] const std::byte* panel(Index index) const { return panels_.data + index * panels_.panel_bytes; }

  Codes codes_;
  Panels panels_;

 private:
  const GemmKernels& kernels_;
};

}  // namespace cpu_ops::grouped
