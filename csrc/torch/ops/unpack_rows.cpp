// Reads rows of a packed weight, for embedding look-ups and for saving.
#include <array>

#include "torch/support/c_call.h"
#include "torch/support/recording.h"
#include "torch/support/registration.h"
#include "torch/support/runtime.h"

namespace cpu_ops {
namespace {

// `in_features` and `type` repeat the weight's header for the op's fake, which cannot read it.
Tensor unpack_rows_op(MaybeTensor out, Tensor weight_tensor, Tensor rows_tensor, Index in_features, ScalarType type) {
  constexpr const char* kOp = "unpack";
  const Context context = current_context();
  Argument packed(kOp, "weight", std::move(weight_tensor));
  std::unique_ptr weight = open_weight(context, kOp, packed.packed_bytes(), dtype_of(type).value_or(Dtype{}));
  const WeightShape& shape = weight->shape();
  if (in_features != shape.k || type != scalar_type(shape.dtype)) {
    refuse(kOp, "rows of ", in_features, " x ", name_of(type), " were asked for, but weight has ", shape.k, " x ",
           name_of(shape.dtype));
  }
  Argument rows(kOp, "rows", std::move(rows_tensor));
  rows.with_dims(1, "[count]").as_integers(ScalarType::Long);
  Tensor result = output(kOp, std::move(out), std::array{rows.size(0), in_features}, type, {&packed, &rows});
  run_and_record("cpu_ops::_unpack_rows",
                 [context, weight = std::move(weight), indices = rows.elements<const Index>(),
                  to = static_cast<std::byte*>(result.data_ptr())] { weight->unpack_rows(context, indices, to); });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  define_with_out<unpack_rows_op>(m, "_unpack_rows",
                                  "Tensor weight, Tensor rows, SymInt in_features, ScalarType dtype");
}

CPU_OPS_EXPORT(unpack_rows, "_unpack_rows", unpack_rows_op)

}  // namespace cpu_ops
