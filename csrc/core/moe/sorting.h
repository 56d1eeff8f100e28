// Sorting rows by their expert, so that each expert's GEMM reads neighbouring rows.
#pragma once

#include <algorithm>
#include <numeric>
#include <span>

#include "core/error.h"
#include "core/parallel/arena.h"
#include "core/parallel/tasks.h"

namespace cpu_ops {

// `ids` is [tokens, top_k]. An id of -1 stands for an expert on another rank.
inline void check_ids(const char* op, std::span<const std::int32_t> ids, Index top_k, Index experts) {
  for (Index i = 0; i < std::ssize(ids); ++i) {
    if (ids[i] < -1 || ids[i] >= experts) {
      refuse(op, "ids[", i / top_k, ", ", i % top_k, "] is ", ids[i], ", but there are ", experts, " experts");
    }
  }
}

// A counting sort.
class ExpertSort {
 public:
  ExpertSort(Arena& arena, Index experts)
      : experts_(experts), row_starts_(arena.take<Index>(experts + 1)), next_row_(arena.take<Index>(experts)) {}

  // Calls place(i, row) for each entry of `ids`, with -1 for the row of an id of -1. Returns each expert's first row,
  // and then the number of rows.
  template <class Place>
  [[nodiscard]] std::span<const Index> sort(std::span<const std::int32_t> ids, const Place& place) const {
    const std::span row_starts(row_starts_, experts_ + 1);
    std::ranges::fill(row_starts, 0);
    for (const std::int32_t id : ids) row_starts[id + 1] += id >= 0;
    std::partial_sum(row_starts.begin(), row_starts.end(), row_starts.begin());
    std::copy_n(row_starts.begin(), experts_, next_row_);
    for (Index i = 0; i < std::ssize(ids); ++i) place(i, ids[i] >= 0 ? next_row_[ids[i]]++ : -1);
    return row_starts;
  }

 private:
  Index experts_;
  Index* row_starts_;
  Index* next_row_;  // Each expert's next free row.
};

// Calls copy(i) for `count` rows or tokens, each of which moves about `elements` elements.
template <class Copy>
void copy_in_parallel(const Context& context, Index count, Index elements, const Copy& copy) {
  constexpr Index kElementsPerWorker = 1 << 15;
  run_ranged(context, count, workers_for(context, count * elements, kElementsPerWorker),
             [&](Index i, Index) { copy(i); });
}

}  // namespace cpu_ops
