// Moving the operands of a product into and out of the forms that its tile reads.
#pragma once

#include "kernels/simd/prefetch.h"
#include "kernels/simd/vector.h"

namespace cpu_ops {
namespace {

// Where a panel keeps column n at depth k.
template <class V>
constexpr Index panel_index(Index k, Index n) {
  return (k / V::kPack * kPanel + n) * V::kPack + k % V::kPack;
}

// Fills depths [begin, end) of a panel from any strides, one element at a time. Columns from `columns` on become
// zero, and so do the other depths that share an instruction with these.
template <class V, class T>
void gather_panel(const T* weight, const Matrix& strides, Index columns, Index begin, Index end, T* panel) {
  for (Index k = round_down(begin, V::kPack); k < round_up(end, V::kPack); ++k) {
    const Index filled = k >= begin && k < end ? columns : 0;
    for (Index n = 0; n < kPanel; ++n) {
      panel[panel_index<V>(k, n)] = n < filled ? weight[n * strides.row_stride + k * strides.column_stride] : T{};
    }
  }
}

// memcpy would move 16 bytes at a time, whatever the ISA has.
template <class V, Index kCount, class T>
CPU_OPS_INLINE void copy_vectors(T* to, const T* from) {
  using Piece = Lanes<std::uint8_t, min(sizeof(typename V::Floats), kCount * sizeof(T))>;
  CPU_OPS_UNROLL
  for (Index i = 0; i < kCount; i += sizeof(Piece) / sizeof(T)) write(to + i, read<Piece>(from + i));
}

// Fills `depth` rows of a panel from its columns. The first half of those is at `lower`, and the rest at `upper`.
template <class V, class T>
CPU_OPS_INLINE void transpose_panel(Rows<const T> lower, Rows<const T> upper, Index depth, T* panel,
                                    Prefetcher& ahead) {
  constexpr int kHalf = kPanel / 2;
  for (Index k = 0; k < depth; k += kLineBytes / sizeof(T)) {
    CPU_OPS_UNROLL
    for (int step = 0; step < kLineBytes * kPanel / Prefetcher::kStepBytes; ++step) ahead.step();
    V::template transpose<V::kPack * sizeof(T)>(
        [&](int n) {
          return n < kHalf ? lower.data + n * lower.stride + k : upper.data + (n - kHalf) * upper.stride + k;
        },
        as_writable_bytes(panel + k * kPanel));
  }
}

// Returns the depth that it has filled.
template <class V, class T>
Index pack_rows(Rows<const T> weight, Index panels, Index depth, Rows<T> to, const Prefetch& next) {
  constexpr Index kRun = 512 / sizeof(T);
  constexpr Index kHalf = kPanel / 2;
  depth = round_down(depth, kLineBytes / sizeof(T));
  Prefetcher ahead(next, panels * depth * kPanel * kBytes<T> / Prefetcher::kStepBytes, to.data);
  for (Index p = 0; p < panels; ++p) {
    const T* const lower = weight.data + p * kPanel * weight.stride;
    const T* const upper = lower + kHalf * weight.stride;
    T* const panel = to.data + p * to.stride;
    Index k = 0;
    // Rows that are whole pages apart all fall into one set of L1, which holds 8 of them, so each line would be
    // fetched four times. Half of the rows go through a buffer, which takes half as long as that.
    for (; weight.stride * kBytes<T> % 4096 == 0 && k + kRun <= depth; k += kRun) {
      alignas(kCacheLine) T buffer[kHalf][kRun + kCacheLine / sizeof(T)];
      for (Index n = 0; n < kHalf; ++n) copy_vectors<V, kRun>(buffer[n], upper + n * weight.stride + k);
      transpose_panel<V, T>({lower + k, weight.stride}, {buffer[0], sizeof buffer[0] / sizeof(T)}, kRun,
                            panel + k * kPanel, ahead);
    }
    transpose_panel<V, T>({lower + k, weight.stride}, {upper + k, weight.stride}, depth - k, panel + k * kPanel, ahead);
  }
  return depth;
}

// Copies V::kPack rows of kPanel columns to a panel.
template <class V, class T>
CPU_OPS_INLINE void interleave_rows(Rows<const T> rows, T* to) {
  if constexpr (V::kPack == 1) {
    copy_vectors<V, kPanel>(to, rows.data);
  } else {
    constexpr int kSide = kLineBytes / sizeof(T);
    CPU_OPS_UNROLL
    for (int n = 0; n < kPanel; n += kSide) {
      Line lines[V::kPack];
      CPU_OPS_UNROLL
      for (int k = 0; k < V::kPack; ++k) lines[k] = read<Line>(rows.data + k * rows.stride + n);
      riffle<sizeof(T)>(lines);
      CPU_OPS_UNROLL
      for (int i = 0; i < V::kPack; ++i) write(to + n * V::kPack + i * kSide, lines[i]);
    }
  }
}

// Takes the weight as [depth, columns]. Returns the depth that it has filled.
template <class V, class T>
Index pack_columns(Rows<const T> weight, Index panels, Index depth, Rows<T> to, const Prefetch& next) {
  depth = round_down(depth, V::kPack);
  Prefetcher ahead(next, panels * depth / V::kPack, to.data);
  for (Index k = 0; k < depth; k += V::kPack) {
    for (Index p = 0; p < panels; ++p) {
      ahead.step();
      interleave_rows<V, T>({weight.data + k * weight.stride + p * kPanel, weight.stride},
                            to.data + p * to.stride + k * kPanel);
    }
  }
  return depth;
}

template <class V, class T>
void pack(const Matrix& weight, Index columns, Index depth, Rows<std::byte> panels, const Prefetch& next) {
  const T* const from = as<T>(weight.data);
  const Rows<T> to = {as<T>(panels.data), panels.stride};
  const Index whole = columns / kPanel;

  Index done = 0;  // The depth to which the whole panels are filled.
  if (weight.column_stride == 1) {
    done = pack_rows<V, T>({from, weight.row_stride}, whole, depth, to, next);
  } else if (weight.row_stride == 1) {
    done = pack_columns<V, T>({from, weight.column_stride}, whole, depth, to, next);
  }
  for (Index p = done == depth ? whole : 0; p * kPanel < columns; ++p) {
    gather_panel<V>(from + p * kPanel * weight.row_stride, weight, columns - p * kPanel, p < whole ? done : 0, depth,
                    to.data + p * to.stride);
  }
}

template <class V, class T>
void unpack(const std::byte* panel, Index column, Index depth, std::byte* out) {
  for (Index k = 0; k < depth; ++k) as<T>(out)[k] = as<T>(panel)[panel_index<V>(k, column)];
}

template <class V, class T>
void stage(Rows<const std::byte> in, Index rows, Index depth, Rows<std::byte> left) {
  for (Index r = 0; r < rows; ++r) {
    const T* const from = as<T>(in.data) + r * in.stride;
    auto* const to = as<typename V::Left>(left.data) + r * left.stride;
    if constexpr (V::kPack == 1) {
      for (Index k = 0; k < depth; k += V::kLanes) V::store(to + k, load_some<V>(from + k, depth - k));
    } else {
      copy(to, from, depth);
      for (Index k = depth; k % V::kPack != 0; ++k) to[k] = {};
    }
  }
}

}  // namespace
}  // namespace cpu_ops
