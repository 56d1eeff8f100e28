// A tensor argument that knows its name, so that every check can say what was wrong with it.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <ostream>
#include <span>

#include "core/attention/kv_cache.h"
#include "core/error.h"
#include "core/weights/weight.h"

namespace cpu_ops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using MaybeTensor = std::optional<Tensor>;

// Sizes, which print as [2, 3].
struct Shape : std::span<const Index> {
  using span::span;
  friend std::ostream& operator<<(std::ostream& out, const Shape& shape);
};

ScalarType scalar_type(Dtype dtype);
std::optional<Dtype> dtype_of(ScalarType type);
const char* name_of(ScalarType type);

// A contiguous, uninitialised CPU tensor.
Tensor allocate(std::span<const Index> sizes, ScalarType type);

class Argument {
 public:
  using Inputs = std::initializer_list<const Argument*>;  // Null entries are skipped.

  // Refuses a tensor whose elements cannot be read through a pointer and strides: one on another device, a sparse or
  // MKL-DNN one, or one whose storage has been freed.
  Argument(const char* op, const char* name, Tensor tensor);

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    cpu_ops::refuse(op_, name_, parts...);
  }

  // Each of these refuses a tensor that does not match. For the message, `axes` describes the expected shape, and
  // `source` names the argument that determines the dtype.
  Argument& with_dims(Index dims, const char* axes);
  Argument& with_shape(std::span<const Index> shape, const char* axes);
  Argument& with_dtype(ScalarType type, const char* source = nullptr);
  Argument& writable();  // No two of its elements may have the same address, as they do in an expanded tensor.
  Argument& sharing_no_memory_with(Inputs inputs);
  [[nodiscard]] Dtype float_dtype() const;

  // Each of these replaces the tensor by a copy, unless it is already in the right form.
  Argument& dense();                       // Contiguous.
  Argument& dense_rows();                  // Contiguous along the last axis.
  Argument& as_floats();                   // Contiguous float32, from any float dtype.
  Argument& as_integers(ScalarType type);  // From int32 or int64, and contiguous along the last axis.

  // For an input that is read while `written` is written. If the two share memory, this one is replaced by a copy.
  Argument& apart_from(const Argument& written);

  // The tensor as a matrix, with all axes but the last flattened. It is copied only if no single stride can do that.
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

  [[nodiscard]] bool has_strides_of(const Argument& other) const {
    return std::ranges::equal(strides_, other.strides_);
  }

  // For a plain weight [N, K]. weight_shape() refuses any other tensor.
  WeightShape weight_shape();
  [[nodiscard]] Matrix matrix() const;

  // For a packed weight. It refuses any other tensor.
  std::span<const std::byte> packed_bytes();

  // For a tensor [tokens, heads, head_size].
  [[nodiscard]] Heads<const std::byte> heads() const { return {bytes(), stride(0), stride(1)}; }

 private:
  Argument& hold(Tensor tensor);
  Argument& hold_copy(ScalarType type);

  // The bytes from the first element to the end of the last one.
  [[nodiscard]] Index extent_bytes() const;
  [[nodiscard]] bool overlaps(const Argument& other) const;

  const char* op_;
  const char* name_;
  Tensor tensor_;
  Shape shape_;
  Shape strides_;
};

// The tensor for an op's result: `given`, after checking it against the shape and the op's inputs, or else a new one.
Tensor output(const char* op, MaybeTensor given, std::span<const Index> sizes, ScalarType type,
              Argument::Inputs inputs);

inline const Argument* or_null(const std::optional<Argument>& argument) { return argument ? &*argument : nullptr; }

inline std::optional<Argument> optional_argument(const char* op, const char* name, MaybeTensor tensor) {
  return tensor ? std::optional(Argument(op, name, std::move(*tensor))) : std::nullopt;
}

}  // namespace cpu_ops
