#include "core/lora/lora.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/error.h"
#include "core/parallel/arena.h"
#include "core/parallel/tasks.h"

namespace cpu_ops {
namespace {

// A task packs its adapter anew, which costs as much as about three tokens do. With these sizes that is little, and the
// operands of each GEMM stay in L1.
constexpr Index kTokensPerTask = 48;
constexpr Index kSliceK = 256;
constexpr Index kSliceN = 128;

constexpr Index kProductsPerWorker = 1 << 16;

// Some tokens that share an adapter.
struct TokenGroup {
  Index adapter = 0;
  std::span<const Index> tokens;
};

class LoraWorker {
 public:
  LoraWorker(Arena& arena, const Context& context, const Lora& lora)
      : kernels_(context.kernels(lora.dtype)),
        lora_(lora),
        bytes_(element_bytes(lora.dtype)),
        padded_rank_(round_up(lora.rank, kAPadding)),
        a_stride_(max(kSliceK, padded_rank_)),
        rows_(arena.take<std::byte>(kTokensPerTask * a_stride_ * bytes_)),
        packed_a_(arena.take<std::byte>(kTokensPerTask * a_stride_ * kernels_.gemm.a_bytes + kASlackBytes)),
        packed_b_(arena.take<std::byte>(max(kSliceK, kSliceN) * padded_rank_ * bytes_)),
        c_(arena.take<float>(kTokensPerTask * max(kSliceN, padded_rank_))) {}

  void run(const TokenGroup& group, Interval columns) const {
    const Index m = std::ssize(group.tokens);
    if (lora_.a.first.data) {
      shrink(group);
      kernels_.gemm.pack_a({rows_, a_stride_}, m, lora_.rank, {packed_a_, padded_rank_});
    } else {
      kernels_.gemm.pack_a(rows_of_x(group, {0, lora_.rank}), m, lora_.rank, {packed_a_, padded_rank_});
    }
    for (Index n = columns.begin; n < columns.end; n += kSliceN) expand(group, {n, min(columns.end, n + kSliceN)});
  }

 private:
  [[nodiscard]] static bool is_consecutive(const TokenGroup& group) {
    return group.tokens.back() - group.tokens.front() + 1 == std::ssize(group.tokens);
  }

  // Some columns of the group's rows of x. Unless those rows are neighbours, they are copied together.
  [[nodiscard]] Rows<const std::byte> rows_of_x(const TokenGroup& group, Interval columns) const {
    const auto at = [&](Index token) { return lora_.x.data + (token * lora_.x.stride + columns.begin) * bytes_; };
    if (is_consecutive(group)) return {at(group.tokens.front()), lora_.x.stride};
    for (Index i = 0; i < std::ssize(group.tokens); ++i) {
      std::memcpy(rows_ + i * a_stride_ * bytes_, at(group.tokens[i]), columns.size() * bytes_);
    }
    return {rows_, a_stride_};
  }

  // An adapter's matrix, from `row` and `column` on.
  [[nodiscard]] Matrix corner(const AdapterStack& stack, Index adapter, Index row, Index column) const {
    Matrix matrix = stack.first;
    matrix.data += (adapter * stack.stride + row * matrix.row_stride + column * matrix.column_stride) * bytes_;
    return matrix;
  }

  // c_ = or += packed_a_ * weight^T, for a weight [n, k]. Packing it prefetches `next`.
  void multiply(Index m, const Matrix& weight, Index n, Index k, bool accumulate, const Prefetch& next) const {
    const Index padded_k = round_up(k, kernels_.gemm.k_multiple);
    kernels_.gemm.pack_b(weight, n, k, {packed_b_, padded_k * kPanel}, next);
    kernels_.gemm.multiply({.a = {packed_a_, round_up(k, kAPadding)},
                            .b = {packed_b_, padded_k * kPanel},
                            .c = {c_, round_up(n, kPanel)},
                            .m = m,
                            .panels = ceil_div(n, kPanel),
                            .k = padded_k,
                            .accumulate = accumulate});
  }

  // Leaves x * a^T in rows_.
  void shrink(const TokenGroup& group) const {
    const Index m = std::ssize(group.tokens);
    for (Index k = 0; k < lora_.k; k += kSliceK) {
      const Index size = min(kSliceK, lora_.k - k);
      kernels_.gemm.pack_a(rows_of_x(group, {k, k + size}), m, size, {packed_a_, round_up(size, kAPadding)});
      const Matrix slice = corner(lora_.a, group.adapter, 0, k);
      const Index ahead = min(kSliceK, lora_.k - k - size);
      const Prefetch next = {slice.data + size * bytes_, ahead * bytes_, ahead > 0 ? lora_.rank : 0,
                             slice.row_stride * bytes_};
      multiply(m, slice, lora_.rank, size, k > 0, next);
    }
    kernels_.rowwise.apply_epilogue(
        {.c = {c_, round_up(lora_.rank, kPanel)}, .out = {rows_, a_stride_}, .m = m, .n = lora_.rank});
  }

  // Adds packed_a_ * b^T to some columns of y.
  void expand(const TokenGroup& group, Interval columns) const {
    const Index m = std::ssize(group.tokens);
    const Matrix slice = corner(lora_.b, group.adapter, columns.begin, 0);
    const Index slice_bytes = columns.size() * slice.row_stride * bytes_;
    multiply(m, slice, columns.size(), lora_.rank, false, {slice.data + slice_bytes, slice_bytes});

    const Index c_stride = round_up(columns.size(), kPanel);
    const Index rows = is_consecutive(group) ? m : 1;
    for (Index i = 0; i < m; i += rows) {
      std::byte* const y = lora_.y.data + (group.tokens[i] * lora_.y.stride + columns.begin) * bytes_;
      kernels_.rowwise.apply_epilogue({.c = {c_ + i * c_stride, c_stride},
                                       .residual = {y, lora_.y.stride},
                                       .out = {y, lora_.y.stride},
                                       .m = rows,
                                       .n = columns.size()});
    }
  }

  const Kernels& kernels_;
  const Lora& lora_;
  Index bytes_;
  Index padded_rank_;
  Index a_stride_;
  std::byte* rows_;  // Rows of x that were copied together, and later the result of shrink().
  std::byte* packed_a_;
  std::byte* packed_b_;
  float* c_;
};

struct Workspace {
  Workspace(Arena& arena, const Context& context, const Lora& lora)
      : worker_bytes(bytes_of<LoraWorker>(context, lora)),
        next_place(arena.take<Index>(lora.adapter_count + 1)),
        sorted_tokens(arena.take<Index>(std::ssize(lora.adapters))),
        groups(arena.take<TokenGroup>(lora.adapter_count + std::ssize(lora.adapters) / kTokensPerTask)),
        worker_memory(arena.take<std::byte>(context.threads * worker_bytes)) {}

  Index worker_bytes;
  Index* next_place;  // For each adapter, where its next token goes in sorted_tokens.
  Index* sorted_tokens;
  TokenGroup* groups;
  std::byte* worker_memory;
};

// A counting sort by adapter.
std::span<const TokenGroup> group_tokens(const Lora& lora, const Workspace& memory) {
  const std::span places(memory.next_place, lora.adapter_count + 1);
  std::ranges::fill(places, 0);
  for (const Index adapter : lora.adapters) places[adapter + 1] += adapter >= 0;
  std::partial_sum(places.begin(), places.end(), places.begin());

  TokenGroup* end = memory.groups;
  for (Index adapter = 0; adapter < lora.adapter_count; ++adapter) {
    const Index count = places[adapter + 1] - places[adapter];
    const Index* const first = memory.sorted_tokens + places[adapter];
    const Index groups = ceil_div(count, kTokensPerTask);
    for (Index i = 0; i < groups; ++i)
      *end++ = {adapter, {first + count * i / groups, first + count * (i + 1) / groups}};
  }
  for (Index token = 0; token < std::ssize(lora.adapters); ++token) {
    if (const Index adapter = lora.adapters[token]; adapter >= 0) memory.sorted_tokens[places[adapter]++] = token;
  }
  return {memory.groups, end};
}

}  // namespace

void add_lora(const Context& context, const Lora& lora) {
  Index tokens = 0;
  for (Index i = 0; i < std::ssize(lora.adapters); ++i) {
    if (lora.adapters[i] < -1 || lora.adapters[i] >= lora.adapter_count) {
      refuse("add_lora", "adapters[", i, "] is ", lora.adapters[i], ", but there are ", lora.adapter_count);
    }
    tokens += lora.adapters[i] >= 0;
  }
  if (tokens == 0 || lora.rank == 0 || lora.k == 0 || lora.n == 0) return;

  Arena arena(context.workspace(bytes_of<Workspace>(context, lora)));
  const Workspace memory(arena, context, lora);
  const std::span groups = group_tokens(lora, memory);

  // If there are more workers than groups, they share a group's columns. Each of them then repeats its first product,
  // which is cheaper than waiting for each other.
  const Index rows = tokens + std::ssize(groups) * context.tuning->rows_per_read;
  const Index workers = workers_for(context, rows * lora.rank * (lora.k + lora.n), kProductsPerWorker);
  const Index slices = ceil_div(lora.n, kSliceN);
  const Index parts = min(slices, ceil_div(workers, std::ssize(groups)));
  run_ranged(context, std::ssize(groups) * parts, workers, [&](Index task, Index worker) {
    Arena own(memory.worker_memory + worker * memory.worker_bytes);
    const Index part = task % parts;
    const Interval columns = {slices * part / parts * kSliceN, min(lora.n, slices * (part + 1) / parts * kSliceN)};
    LoraWorker(own, context, lora).run(groups[task / parts], columns);
  });
}

}  // namespace cpu_ops
