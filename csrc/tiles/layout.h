// Moving the operands of a product into and out of the forms that its tile reads.
#pragma once

#include "tiles/prefetch.h"
#include "tiles/vector.h"

namespace cpu_ops {
namespace {

// Fills rows [begin, end) of a panel from any strides, one element at a time.
template <class T>
void gather_panel(const T* weight, const Matrix& strides, Index columns, Index begin, Index end, T* panel) {
  for (Index k = begin; k < end; ++k) {
    for (Index n = 0; n < kPanel; ++n) {
      panel[k * kPanel + n] = n < columns ? weight[n * strides.row_stride + k * strides.column_stride] : T{};
    }
  }
}

template <class V, class T>
void pack(const Matrix& weight, Index columns, Index depth, Rows<std::byte> panels, const Prefetch& next) {
  const T* const from = as<T>(weight.data);
  T* const to = as<T>(panels.data);
  const Index row_stride = weight.row_stride;
  const Index whole = columns / kPanel;

  Index done = 0;  // The depth to which the whole panels are filled.
  if (weight.column_stride == 1) {
    constexpr Index kStep = 16 / sizeof(T);
    constexpr int kLines = 16 * kPanel / kCacheLine;
    done = round_down(depth, kStep);
    Prefetcher ahead(next, whole * done / kStep * kLines, to);
    for (Index p = 0; p < whole; ++p) {
      for (Index k = 0; k < done; k += kStep) {
        CPU_OPS_UNROLL
        for (int line = 0; line < kLines; ++line) ahead.step();
        V::transpose(from + p * kPanel * row_stride + k, row_stride, to + p * panels.stride + k * kPanel);
      }
    }
  } else if (row_stride == 1) {
    done = depth;
    const Index column_stride = weight.column_stride;
    Prefetcher ahead(next, whole * depth, to);
    for (Index k = 0; k < depth; ++k) {
      for (Index p = 0; p < whole; ++p) {
        ahead.step();
        copy(to + p * panels.stride + k * kPanel, from + k * column_stride + p * kPanel, kPanel);
      }
    }
  }
  for (Index p = done == depth ? whole : 0; p * kPanel < columns; ++p) {
    gather_panel(from + p * kPanel * row_stride, weight, columns - p * kPanel, p < whole ? done : 0, depth,
                 to + p * panels.stride);
  }
}

template <class T>
void unpack(const std::byte* panel, Index column, Index depth, std::byte* out) {
  for (Index k = 0; k < depth; ++k) as<T>(out)[k] = as<T>(panel)[k * kPanel + column];
}

// The left operand is float32, so that a broadcast is a plain load.
template <class V, class T>
void stage(Rows<const std::byte> in, Index rows, Index depth, Rows<float> left) {
  for (Index r = 0; r < rows; ++r) {
    const T* const from = as<T>(in.data) + r * in.stride;
    float* const to = left.data + r * left.stride;
    for (Index k = 0; k < depth; k += V::kLanes) V::store(to + k, load_some<V>(from + k, depth - k));
  }
}

}  // namespace
}  // namespace cpu_ops
