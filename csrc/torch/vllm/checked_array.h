// Bounds-checked access to tensors, for the runner's bookkeeping ops, whose indices all come from other tensors.
#pragma once

#include <span>
#include <type_traits>

#include "torch/support/argument.h"

namespace cpu_ops {

// A view of a vector or a matrix, with any strides. An index outside it is refused, with the argument's name.
template <class T>
class CheckedArray {
 public:
  CheckedArray(const char* op, const char* name, Tensor tensor) : argument_(op, name, std::move(tensor)) {
    argument_.with_dtype(std::is_same_v<T, float> ? ScalarType::Float
                         : sizeof(T) == 8         ? ScalarType::Long
                                                  : ScalarType::Int);
    if (argument_.dims() != 1) {
      argument_.with_dims(2, "a vector or a matrix");
      columns_ = argument_.size(1);
      column_stride_ = argument_.stride(1);
    }
    data_ = argument_.elements<T>().data();
  }

  [[nodiscard]] Index rows() const { return argument_.size(0); }
  [[nodiscard]] Index columns() const { return columns_; }

  T& operator()(Index row, Index column = 0) const {
    if (row < 0 || row >= rows() || column < 0 || column >= columns_) [[unlikely]] {
      argument_.refuse(" has shape ", argument_.shape(), ", but [", row, ", ", column, "] is needed");
    }
    return data_[row * argument_.stride(0) + column * column_stride_];
  }

  // The first `count` elements of a row, which must be dense. There must be at least one.
  [[nodiscard]] std::span<T> start_of_row(Index row, Index count) const {
    if (count > 1 && column_stride_ != 1) argument_.refuse(" must have dense rows");
    return {&(*this)(row, 0), &(*this)(row, count - 1) + 1};
  }

 private:
  Argument argument_;
  T* data_ = nullptr;
  Index columns_ = 1;
  Index column_stride_ = 0;
};

using Int32s = CheckedArray<std::int32_t>;
using Int64s = CheckedArray<std::int64_t>;
using Float32s = CheckedArray<float>;

}  // namespace cpu_ops
