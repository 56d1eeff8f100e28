#include "torch/support/argument.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "torch/support/recording.h"
#include "torch/support/threads.h"

namespace cpu_ops {

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (std::size_t i = 0; i < shape.size(); ++i) out << (i > 0 ? ", " : "") << shape[i];
  return out << ']';
}

ScalarType scalar_type(Dtype dtype) {
  constexpr ScalarType kTypes[kDtypes] = {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half};
  return kTypes[static_cast<int>(dtype)];
}

std::optional<Dtype> dtype_of(ScalarType type) {
  for (const Dtype dtype : {Dtype::kFloat32, Dtype::kBFloat16, Dtype::kFloat16}) {
    if (type == scalar_type(dtype)) return dtype;
  }
  return std::nullopt;
}

const char* name_of(ScalarType type) {
  switch (type) {
    case ScalarType::Float: return "float32";
    case ScalarType::BFloat16: return "bfloat16";
    case ScalarType::Half: return "float16";
    case ScalarType::Float8_e4m3fn: return "float8_e4m3fn";
    case ScalarType::Float8_e5m2: return "float8_e5m2";
    case ScalarType::Double: return "float64";
    case ScalarType::Long: return "int64";
    case ScalarType::Int: return "int32";
    case ScalarType::Short: return "int16";
    case ScalarType::Char: return "int8";
    case ScalarType::Byte: return "uint8";
    case ScalarType::Bool: return "bool";
    default: return torch::headeronly::toString(type);
  }
}

// This calls torch's C shim directly. Going through the dispatcher would take as long as a small op does.
Tensor allocate(std::span<const Index> sizes, ScalarType type) {
  skip_recording();  // The memory would be gone by the time of a replay.
  std::vector<Index> strides(sizes.size(), 1);
  for (Index i = std::ssize(sizes) - 1; i > 0; --i) {
    if (__builtin_mul_overflow(strides[i], max(1, sizes[i]), &strides[i - 1])) {
      throw std::length_error("cpu_ops: a result or a copy would have more elements than memory can hold");
    }
  }
  const auto dtype = torch::stable::detail::to<std::int32_t>(torch::stable::detail::from(type));
  AtenTensorHandle handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(std::ssize(sizes), sizes.data(), strides.data(), dtype,
                                                  aoti_torch_device_type_cpu(), 0, &handle));
  return Tensor(handle);
}

Tensor output(const char* op, MaybeTensor given, std::span<const Index> sizes, ScalarType type,
              Argument::Inputs inputs) {
  if (!given) return allocate(sizes, type);
  Argument out(op, "out", std::move(*given));
  if (!out.with_dtype(type).with_shape(sizes, "the result's").tensor().is_contiguous()) out.refuse(" must be dense");
  return out.sharing_no_memory_with(inputs).tensor();
}

Argument::Argument(const char* op, const char* name, Tensor tensor) : op_(op), name_(name), tensor_(std::move(tensor)) {
  if (!tensor_.is_cpu()) refuse(" is on another device, but must be on the CPU");
  std::int32_t layout = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor_.get(), &layout));
  if (layout != aoti_torch_layout_strided())
    refuse(" is a sparse or MKL-DNN tensor, but must be strided; call to_dense()");
  hold(tensor_);

  // Offloading libraries free a tensor's memory by resizing its storage, and the tensor keeps its shape.
  const Index extent = extent_bytes();
  if (extent == 0) return;
  Index held = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor_.get(), &held));
  const Index needed = tensor_.storage_offset() * static_cast<Index>(tensor_.element_size()) + extent;
  if (held < needed) refuse(" needs ", needed, " bytes of storage, but has ", held, "; was it freed or offloaded?");
  if (!bytes()) refuse(" has no memory of its own, but must be an ordinary tensor");
}

Index Argument::extent_bytes() const {
  Index last = 0;
  for (Index axis = 0; axis < dims(); ++axis) {
    if (size(axis) == 0) return 0;
    last += (size(axis) - 1) * stride(axis);
  }
  return (last + 1) * static_cast<Index>(tensor_.element_size());
}

// The copy is contiguous.
Argument& Argument::hold_copy(ScalarType type) {
  skip_recording();  // After a fork, another thread allocates the copy, and so cannot stop this thread's recording.
  Tensor copy;
  run_fork_safe([&] {
    copy = allocate(shape_, type);
    torch::stable::copy_(copy, tensor_);
  });
  return hold(std::move(copy));
}

Argument& Argument::hold(Tensor tensor) {
  tensor_ = std::move(tensor);
  const auto sizes = tensor_.sizes();
  shape_ = {sizes.data(), sizes.size()};
  strides_ = {tensor_.strides().data(), sizes.size()};
  return *this;
}

Argument& Argument::with_dims(Index dims, const char* axes) {
  if (this->dims() != dims) refuse(" has shape ", shape_, ", but must be ", axes);
  return *this;
}

Argument& Argument::with_shape(std::span<const Index> shape, const char* axes) {
  if (!std::ranges::equal(shape_, shape)) {
    refuse(" has shape ", shape_, ", but must be ", axes, " = ", Shape(shape.data(), shape.size()));
  }
  return *this;
}

Argument& Argument::with_dtype(ScalarType type, const char* source) {
  if (dtype() != type) {
    refuse(" is ", name_of(dtype()), ", but must be ", name_of(type), source ? ", like " : "", source ? source : "");
  }
  return *this;
}

// Taken from the smallest stride up, each axis must step over all that the axes before it cover.
Argument& Argument::writable() {
  if (tensor_.is_contiguous()) return *this;
  std::vector<std::pair<Index, Index>> axes;
  for (Index axis = 0; axis < dims(); ++axis) {
    if (size(axis) > 1) axes.emplace_back(stride(axis), size(axis));
  }
  std::ranges::sort(axes);
  Index covered = 1;
  for (const auto& [step, count] : axes) {
    if (step < covered) refuse(" has strides ", strides_, " for shape ", shape_, ", but its elements must not overlap");
    covered += (count - 1) * step;
  }
  return *this;
}

Dtype Argument::float_dtype() const {
  if (const std::optional<Dtype> found = dtype_of(dtype())) return *found;
  refuse(" is ", name_of(dtype()), ", but must be float32, bfloat16 or float16");
}

Argument& Argument::dense() { return tensor_.is_contiguous() ? *this : hold_copy(dtype()); }

Argument& Argument::dense_rows() {
  if (stride(-1) == 1 || size(-1) == 1 || tensor_.is_contiguous()) return *this;

  // An expanded axis is copied once, and expanded again afterwards.
  const std::vector<Index> sizes(shape_.begin(), shape_.end());
  for (Index axis = 0; axis < dims() - 1; ++axis) {
    if (stride(axis) == 0) hold(torch::stable::narrow(tensor_, axis, 0, 1));
  }
  hold_copy(dtype());
  std::vector<Index> strides(strides_.begin(), strides_.end());
  for (Index axis = 0; axis < dims(); ++axis) {
    if (size(axis) != sizes[axis]) strides[axis] = 0;
  }
  AtenTensorHandle expanded = nullptr;
  TORCH_ERROR_CODE_CHECK(
      aoti_torch__reinterpret_tensor(tensor_.get(), dims(), sizes.data(), strides.data(), 0, &expanded));
  return hold(Tensor(expanded));
}

bool Argument::overlaps(const Argument& other) const {
  const Index extent = extent_bytes();
  const Index other_extent = other.extent_bytes();
  return extent > 0 && other_extent > 0 && std::less()(bytes(), other.bytes() + other_extent) &&
         std::less()(other.bytes(), bytes() + extent);
}

Argument& Argument::apart_from(const Argument& written) { return overlaps(written) ? hold_copy(dtype()) : *this; }

Argument& Argument::sharing_no_memory_with(Inputs inputs) {
  for (const Argument* const input : inputs) {
    if (input && overlaps(*input)) refuse(" shares memory with ", input->name_, ", but must not");
  }
  return *this;
}

Argument& Argument::as_floats() { return float_dtype() == Dtype::kFloat32 ? dense() : hold_copy(ScalarType::Float); }

Argument& Argument::as_integers(ScalarType type) {
  if (dtype() != ScalarType::Int && dtype() != ScalarType::Long) {
    refuse(" is ", name_of(dtype()), ", but must be int32 or int64");
  }
  if (dtype() == type) return dense_rows();
  if (type == ScalarType::Long) return hold_copy(type);

  // Narrowing saturates. Wrapping around could turn a bad index into one that looks valid.
  const Tensor narrow = allocate(shape_, type);
  std::ranges::transform(dense().elements<const Index>(), static_cast<std::int32_t*>(narrow.data_ptr()), [](Index x) {
    using Limits = std::numeric_limits<std::int32_t>;
    return static_cast<std::int32_t>(clamp(x, Limits::min(), Limits::max()));
  });
  return hold(narrow);
}

WeightShape Argument::weight_shape() {
  with_dims(2, "[N, K]");
  return {float_dtype(), size(0), size(1)};
}

// The stride of an axis of size 1 can be anything, so equal layouts are given equal strides here.
Matrix Argument::matrix() const {
  return tensor_.is_contiguous() ? Matrix{bytes(), size(1), 1} : Matrix{bytes(), stride(0), stride(1)};
}

std::span<const std::byte> Argument::packed_bytes() {
  with_dtype(ScalarType::Byte).with_dims(1, "[bytes]");
  if (!tensor_.is_contiguous() || reinterpret_cast<std::uintptr_t>(bytes()) % sizeof(float) != 0) {
    refuse(" is a strided or shifted view, but must be as it was packed");
  }
  return elements<const std::byte>();
}

Rows<const std::byte> Argument::flat_rows() {
  dense_rows();
  Index row_stride = 0;
  for (Index axis = dims() - 2, rows = 1; axis >= 0; rows *= size(axis--)) {
    if (size(axis) == 1) continue;
    if (rows == 1) row_stride = stride(axis);
    if (stride(axis) != row_stride * rows) return {dense().bytes(), size(-1)};
  }
  return {bytes(), row_stride};
}

}  // namespace cpu_ops
