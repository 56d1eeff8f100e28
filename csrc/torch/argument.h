// A tensor argument that knows its name, so that every check can say what was wrong with it.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <optional>
#include <ostream>
#include <span>

#include "core/error.h"
#include "core/kv_cache.h"

namespace cpu_ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

// Sizes, which print as [2, 3].
struct Shape : std::span<const Index> {
  using span::span;
  friend std::ostream& operator<<(std::ostream& out, const Shape& shape);
};

ScalarType scalar_type(Dtype dtype);
const char* name_of(ScalarType type);

// A dense, uninitialised CPU tensor.
Tensor allocate(std::span<const Index> sizes, ScalarType type);

// The same, unless the caller has one for the result.
Tensor output(const char* op, std::optional<Tensor> given, std::span<const Index> sizes, ScalarType type);

class Argument {
 public:
  // Refuses a tensor that is not on the CPU.
  Argument(const char* op, const char* name, Tensor tensor);

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    cpu_ops::refuse(op_, name_, parts...);
  }

  // Checks. `axes` names the dimensions, and `source` the argument that sets the dtype.
  Argument& with_dims(Index dims, const char* axes);
  Argument& with_shape(std::span<const Index> shape, const char* axes);
  Argument& with_dtype(ScalarType type, const char* source = nullptr);
  [[nodiscard]] Dtype float_dtype() const;

  // These go on with a copy if the tensor is not yet as they say.
  Argument& dense();
  Argument& dense_rows();
  Argument& as_floats();                   // From any float dtype, and dense.
  Argument& as_integers(ScalarType type);  // From int32 or int64, with dense rows.

  // All axes but the last as one, copying only if no stride can do that.
  Rows<const std::byte> flat_rows();

  [[nodiscard]] const Tensor& tensor() const { return tensor_; }
  [[nodiscard]] ScalarType dtype() const { return tensor_.scalar_type(); }
  [[nodiscard]] Shape shape() const { return shape_; }
  [[nodiscard]] Index dims() const { return std::ssize(shape_); }
  [[nodiscard]] Index size(Index axis) const { return shape_[axis < 0 ? axis + dims() : axis]; }
  [[nodiscard]] Index stride(Index axis) const { return strides_[axis < 0 ? axis + dims() : axis]; }
  [[nodiscard]] std::byte* bytes() const { return static_cast<std::byte*>(tensor_.data_ptr()); }

  template <class T>
  [[nodiscard]] std::span<T> elements() const {
    return {static_cast<T*>(tensor_.data_ptr()), static_cast<std::size_t>(tensor_.numel())};
  }

  // Of a packed weight.
  std::span<const std::byte> packed_bytes();

  // Of [tokens, heads, head_size].
  [[nodiscard]] Heads<const std::byte> heads() const { return {bytes(), stride(0), stride(1)}; }

 private:
  Argument& hold(Tensor tensor);

  const char* op_;
  const char* name_;
  Tensor tensor_;
  Shape shape_;
  Shape strides_;
};

}  // namespace cpu_ops
