// The plain format: a float weight with any strides, read from the user's own tensor. See contract/formats/plain.h.
#pragma once

#include "core/weights/weight.h"

namespace cpu_ops::plain {

// `matrix` is the weight [N, K].
std::unique_ptr<Weight> view(const Context& context, const WeightShape& shape, const Matrix& matrix);

}  // namespace cpu_ops::plain
