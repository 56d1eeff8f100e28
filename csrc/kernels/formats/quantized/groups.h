// Walking along the quantisation groups of a weight, and reading their scales and zero points.
#pragma once

#include "contract/formats/quantized.h"
#include "kernels/simd/vector.h"

namespace cpu_ops::quantized {
namespace {

// A range of K that lies within one group. It is the whole group, unless the end of a call or of a buffer cuts it. The
// unscaled sums of a group then wait in QuantizedGemm::partial until its next part.
struct GroupPart {
  Index k_begin;
  Index k_end;
  const std::byte* record;  // The group's record in the first panel of B.
  bool continues_group;     // Whether an earlier part has left sums to start from.
  bool ends_group;

  [[nodiscard]] CPU_OPS_INLINE Index size() const { return k_end - k_begin; }
};

// Cuts the GEMM's range of K at the ends of groups, and into parts of at most `max_size`. Calls visit(part) in order.
template <class Visit>
CPU_OPS_INLINE void for_each_group_part(const QuantizedGemm& gemm, Index max_size, Visit visit) {
  const Layout& layout = *gemm.layout;
  const Index first_group = gemm.k_begin < layout.group_size ? 0 : gemm.k_begin / layout.group_size;
  const std::byte* record = gemm.b + first_group * layout.record_bytes;
  for (Index k = gemm.k_begin, group_begin = first_group * layout.group_size; k < gemm.k_end;) {
    const Index group_end = min(layout.k, group_begin + layout.group_size);
    const Index end = min(min(gemm.k_end, group_end), k + max_size);
    visit(GroupPart{k, end, record, k > group_begin, end == group_end});
    k = end;
    if (k < group_end) continue;
    group_begin = group_end;
    record += layout.record_bytes;
  }
}

// Calls use(Scale{}), with the type of the weight's scales.
template <class Use>
CPU_OPS_INLINE auto with_scale_type(const Layout& layout, Use use) {
  if (layout.scale_dtype == Dtype::kBFloat16) [[likely]]
    return use(BFloat16{});
  if (layout.scale_dtype == Dtype::kFloat16) return use(Float16{});
  return use(float{});
}

// Reads one vector of columns from a group's record: those from `column` on, within panel number `panel`.
template <class V>
class GroupRecord {
 public:
  CPU_OPS_INLINE GroupRecord(const Layout& layout, const GroupPart& part, Index panel, Index column)
      : layout_(layout), record_(part.record + panel * layout.panel_bytes), column_(column) {}

  [[nodiscard]] CPU_OPS_INLINE typename V::Floats scales() const {
    return with_scale_type(layout_, [&]<class Scale>(Scale /*type*/)
                                        CPU_OPS_INLINE_LAMBDA { return V::load(as<Scale>(record_) + column_); });
  }

  // The stored code that stands for zero. It is the zero point, if the weight has those, plus the code offset.
  [[nodiscard]] CPU_OPS_INLINE typename V::Ints zero_codes() const {
    const auto offset = layout_.code_offset + typename V::Ints{};
    return layout_.zero_points_at == 0 ? offset
                                       : offset + V::load_signed_bytes(record_ + layout_.zero_points_at + column_);
  }

  // The sums of (code - zero point) over the group. Only a weight for asymmetric activations has them.
  [[nodiscard]] CPU_OPS_INLINE typename V::Bits centered_code_sums() const {
    return read<typename V::Bits>(as<std::int32_t>(record_ + layout_.sums_at) + column_);
  }

 private:
  const Layout& layout_;
  const std::byte* record_;
  Index column_;
};

// Adds a finished group to one vector of C: c += group_sums * scales. Every quantised GEMM ends a group with this.
template <class V>
CPU_OPS_INLINE void add_scaled(float* c, typename V::Floats group_sums, typename V::Floats scales) {
  V::store(c, V::fma(group_sums, scales, V::load(c)));
}

}  // namespace
}  // namespace cpu_ops::quantized
