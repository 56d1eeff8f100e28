// The GEMM that does the arithmetic of linear layers and of attention: C[M, N] = A[M, K] * B[K, N].
//
// In a linear layer, A is the activations and B the transposed weight. Both are packed before they are multiplied:
//
//   A  converted to the type that the ISA's multiply instruction takes. It is row-major, unless that instruction takes
//      several rows at once: see kernels/gemm/a_order.h.
//   B  cut into panels of kPanel columns, each stored as [K][kPanel]. Where one instruction multiplies several values
//      of K at once, those lie together: [K / k_multiple][kPanel][k_multiple].
//   C  row-major float32.
//
// docs/internals/gemm.md draws the loops around it.
#pragma once

#include "contract/types.h"

namespace cpu_ops {

// A rectangle of memory that the caller will need next. The kernel prefetches it bit by bit, over its whole running
// time. It never loads from it, so the rectangle may reach past the end of a buffer.
struct Prefetch {
  const std::byte* data = nullptr;
  Index row_bytes = 0;
  Index rows = 1;
  Index stride_bytes = 0;
};

// Packing pads each row of A with zeros, to a multiple of this many values.
inline constexpr Index kAPadding = 32;

// A microkernel may read this many bytes past the end of packed A.
inline constexpr Index kASlackBytes = 16;

// c[m, panels * kPanel] = a[m, k] * b[k, panels * kPanel], or += with `accumulate`.
//
// Each element of C is summed in rising order of K, in one accumulator. So a GEMM can be cut into smaller ones along
// any axis without changing a bit of the result.
struct Gemm {
  // Packed by GemmKernels::pack_a, with the same `m`. The GEMM skips the first a_k values of each packed row, and `a`
  // points just past those of the first row, as if A were row-major.
  Rows<const std::byte> a;
  Index a_k = 0;

  Rows<const std::byte> b;  // The stride is from one panel to the next.
  Rows<float> c;
  Index m = 0;
  Index panels = 0;
  Index k = 0;
  bool accumulate = false;
  Prefetch next;
};

// With very few rows of A, packing B would cost more than the multiplication, so some kernels read B in place. They
// advance by this many values of K.
inline constexpr Index kInPlaceKStep = 8;

// One of `count` parts, which are as equal as they can be.
struct Part {
  Index index = 0;
  Index count = 1;
};

// What a norm has to know of a whole row. For RMSNorm, the mean counts as 0.
struct RowMoments {
  float mean = 0;
  float factor = 1;  // 1 / sqrt(variance + eps)
};

// RMSNorm or LayerNorm, which is applied to A while it is packed: (x - mean) * factor * weight + bias.
// `weight` and `bias` are in the dtype of the activations.
struct Norm {
  const RowMoments* moments = nullptr;  // [M], or null if there is no norm.
  const std::byte* weight = nullptr;    // [K]
  const std::byte* bias = nullptr;      // [K], or null.
};

// A microkernel keeps a block of MR x NR elements of C in registers. NR is a whole number of panels.
struct GemmKernels {
  // The largest MR. A GEMM of up to this many rows reads B only once.
  Index mr;

  // The size of an element of packed A: 4 for float32, or 2 where the ISA multiplies bfloat16 directly.
  Index a_bytes;

  // How many values of K one instruction multiplies. A and B are padded with zeros to a multiple of it, and K may be
  // cut only at multiples of it.
  Index k_multiple;

  // NR, in panels, of the microkernel that a GEMM of `m` rows uses. Fewer rows leave registers for more columns.
  Index (*nr_panels)(Index m);

  // Packs x[m, k] as A.
  void (*pack_a)(Rows<const std::byte> x, Index m, Index k, Rows<std::byte> a);
  void (*pack_a_normalized)(Rows<const std::byte> x, Index m, Index k, const Norm&, Rows<std::byte> a);

  // Packs weight[n, k] as the panels of B. The columns that the last panel lacks become zeros.
  void (*pack_b)(const Matrix& weight, Index n, Index k, Rows<std::byte> b, const Prefetch& next);

  void (*multiply)(const Gemm&);
};

}  // namespace cpu_ops
