// Packing A and B into the layouts that the microkernel reads. contract/gemm.h describes them.
//
// A weight [N, K] is the transpose of B, so its row n becomes column n of the panels. Transposing costs about as much
// as multiplying by three rows of A. The alternative, dot products along K, would add each sum in another order than
// the microkernel does, and so give other bits.
#pragma once

#include "kernels/gemm/accumulators.h"

namespace cpu_ops {
namespace {

// The offset of B[k, n] in a panel.
template <class V>
constexpr Index panel_index(Index k, Index n) {
  return (k / V::kKMultiple * kPanel + n) * V::kKMultiple + k % V::kKMultiple;
}

// Fills [k_begin, k_end) of a panel, one element at a time, from a weight with any strides. This is the slow path, for
// edges. It writes zeros to the columns from `columns` on, and to the rest of a K step that the range covers in part.
template <class V, class T>
void gather_panel(const T* weight, const Matrix& strides, Index columns, Index k_begin, Index k_end, T* panel) {
  for (Index k = round_down(k_begin, V::kKMultiple); k < round_up(k_end, V::kKMultiple); ++k) {
    const Index filled = k >= k_begin && k < k_end ? columns : 0;
    for (Index n = 0; n < kPanel; ++n) {
      panel[panel_index<V>(k, n)] = n < filled ? weight[n * strides.row_stride + k * strides.column_stride] : T{};
    }
  }
}

// Copies kCount elements in the ISA's widest vectors. An inlined memcpy would move only 16 bytes at a time.
template <class V, Index kCount, class T>
CPU_OPS_INLINE void copy_vectors(T* to, const T* from) {
  using Bytes = Lanes<std::uint8_t, min(sizeof(typename V::Floats), kCount * sizeof(T))>;
  CPU_OPS_UNROLL
  for (Index i = 0; i < kCount; i += sizeof(Bytes) / sizeof(T)) write(to + i, read<Bytes>(from + i));
}

// Transposes `k_size` elements of kPanel weight rows into a panel. The first half of the rows is at `lower`, and the
// second half at `upper`.
template <class V, class T>
CPU_OPS_INLINE void transpose_panel(Rows<const T> lower, Rows<const T> upper, Index k_size, T* panel,
                                    Prefetcher& ahead) {
  constexpr int kHalf = kPanel / 2;
  for (Index k = 0; k < k_size; k += kSubvectorBytes / sizeof(T)) {
    CPU_OPS_UNROLL
    for (int step = 0; step < kSubvectorBytes * kPanel / Prefetcher::kStepBytes; ++step) ahead.step();
    V::template transpose<V::kKMultiple * sizeof(T)>(
        [&](int n) {
          return n < kHalf ? lower.data + n * lower.stride + k : upper.data + (n - kHalf) * upper.stride + k;
        },
        as_writable_bytes(panel + k * kPanel));
  }
}

// Packs whole panels of a weight that is stored as [N, K]. It leaves out a remainder of K that does not fill a
// subvector, and returns how much of K it has packed.
template <class V, class T>
Index pack_row_major(Rows<const T> weight, Index panels, Index k_size, Rows<T> b, const Prefetch& next) {
  constexpr Index kBuffered = 512 / sizeof(T);  // The elements of a row that the buffer below takes at a time.
  constexpr Index kHalf = kPanel / 2;
  k_size = round_down(k_size, kSubvectorBytes / sizeof(T));
  Prefetcher ahead(next, panels * k_size * kPanel * kBytes<T> / Prefetcher::kStepBytes, b.data);
  for (Index p = 0; p < panels; ++p) {
    const T* const lower = weight.data + p * kPanel * weight.stride;
    const T* const upper = lower + kHalf * weight.stride;
    T* const panel = b.data + p * b.stride;
    Index k = 0;
    // If the rows are a multiple of 4096 bytes apart, all 16 map to the same set of L1, which has only 8 ways. They
    // would evict each other, and each cache line would be fetched four times, once for each of its subvectors. It is
    // twice as fast to copy half of the rows to a buffer first.
    for (; weight.stride * kBytes<T> % 4096 == 0 && k + kBuffered <= k_size; k += kBuffered) {
      alignas(kCacheLine) T buffer[kHalf][kBuffered + kCacheLine / sizeof(T)];
      for (Index n = 0; n < kHalf; ++n) copy_vectors<V, kBuffered>(buffer[n], upper + n * weight.stride + k);
      transpose_panel<V, T>({lower + k, weight.stride}, {buffer[0], sizeof buffer[0] / sizeof(T)}, kBuffered,
                            panel + k * kPanel, ahead);
    }
    transpose_panel<V, T>({lower + k, weight.stride}, {upper + k, weight.stride}, k_size - k, panel + k * kPanel,
                          ahead);
  }
  return k_size;
}

// Writes one K step of a panel, from V::kKMultiple rows of kPanel elements.
template <class V, class T>
CPU_OPS_INLINE void pack_k_step(Rows<const T> rows, T* to) {
  if constexpr (V::kKMultiple == 1) {
    copy_vectors<V, kPanel>(to, rows.data);
  } else if constexpr (LoadsPairs<V>) {
    write(to, V::load_pairs(rows.data, rows.stride));
  } else {
    constexpr int kSide = kSubvectorBytes / sizeof(T);
    CPU_OPS_UNROLL
    for (int n = 0; n < kPanel; n += kSide) {
      Subvector parts[V::kKMultiple];
      CPU_OPS_UNROLL
      for (int k = 0; k < V::kKMultiple; ++k) parts[k] = read<Subvector>(rows.data + k * rows.stride + n);
      interleave<sizeof(T)>(parts);
      CPU_OPS_UNROLL
      for (int i = 0; i < V::kKMultiple; ++i) write(to + n * V::kKMultiple + i * kSide, parts[i]);
    }
  }
}

// Packs whole panels of a weight that is stored as [K, N]. It leaves out a remainder of K that does not fill a K step,
// and returns how much of K it has packed.
template <class V, class T>
Index pack_column_major(Rows<const T> weight, Index panels, Index k_size, Rows<T> b, const Prefetch& next) {
  k_size = round_down(k_size, V::kKMultiple);
  Prefetcher ahead(next, panels * k_size / V::kKMultiple, b.data);
  for (Index k = 0; k < k_size; k += V::kKMultiple) {
    for (Index p = 0; p < panels; ++p) {
      ahead.step();
      pack_k_step<V, T>({weight.data + k * weight.stride + p * kPanel, weight.stride},
                        b.data + p * b.stride + k * kPanel);
    }
  }
  return k_size;
}

template <class V, class T>
void pack_b(const Matrix& weight, Index n, Index k, Rows<std::byte> b, const Prefetch& next) {
  const T* const from = as<T>(weight.data);
  const Rows<T> to = {as<T>(b.data), b.stride};
  const Index whole_panels = n / kPanel;

  Index k_done = 0;  // How much of K a fast path has packed, in the whole panels.
  if (weight.column_stride == 1) {
    k_done = pack_row_major<V, T>({from, weight.row_stride}, whole_panels, k, to, next);
  } else if (weight.row_stride == 1) {
    k_done = pack_column_major<V, T>({from, weight.column_stride}, whole_panels, k, to, next);
  }
  // The slow path does the rest of K in the whole panels, and all of a last, partial panel.
  for (Index p = k_done == k ? whole_panels : 0; p * kPanel < n; ++p) {
    gather_panel<V>(from + p * kPanel * weight.row_stride, weight, n - p * kPanel, p < whole_panels ? k_done : 0, k,
                    to.data + p * to.stride);
  }
}

// Writes one row of packed A, and its padding. load(k, count) returns the row's values from `k` on, of which `count`
// exist, as load_some() does.
template <class V, class Load>
CPU_OPS_INLINE void pack_a_row(const typename AOrderOf<V>::RowWriter& row, Index k_size, Load load) {
  const auto put = [&](Index k, typename V::Floats x) CPU_OPS_INLINE_LAMBDA {
    row.template write<V::kLanes>(k, [&](auto* to) CPU_OPS_INLINE_LAMBDA { V::store(to, x); });
  };
  Index k = 0;
  for (; k + kPanel <= k_size; k += kPanel) {
    CPU_OPS_UNROLL
    for (int i = 0; i < kPanel; i += V::kLanes) put(k + i, load(k + i, V::kLanes));
  }
  const Index padded_k = round_up(k_size, kAPadding);
  CPU_OPS_ROLLED
  for (; k < padded_k; k += V::kLanes) {
    put(k, k < k_size ? load(k, k_size - k) : typename V::Floats{});
  }
}

// For FMA this converts to float32. For bfloat16 instructions it only copies.
template <class V, class T>
void pack_a(Rows<const std::byte> x, Index m, Index k_size, Rows<std::byte> a) {
  for (Index r = 0; r < m; ++r) {
    const T* const from = as<T>(x.data) + r * x.stride;
    const typename AOrderOf<V>::RowWriter row(a, m, r);
    if constexpr (V::kKMultiple == 1) {
      pack_a_row<V>(row, k_size,
                    [&](Index k, Index count) CPU_OPS_INLINE_LAMBDA { return load_some<V>(from + k, count); });
    } else {
      const auto put = [&](Index k, const T* values) CPU_OPS_INLINE_LAMBDA {
        row.template write<kAPadding>(k, [&](T* to) CPU_OPS_INLINE_LAMBDA { copy_vectors<V, kAPadding>(to, values); });
      };
      Index k = 0;
      for (; k + kAPadding <= k_size; k += kAPadding) put(k, from + k);
      if (k == k_size) continue;
      T padded[kAPadding] = {};
      copy(padded, from + k, k_size - k);
      put(k, padded);
    }
  }
}

}  // namespace
}  // namespace cpu_ops
