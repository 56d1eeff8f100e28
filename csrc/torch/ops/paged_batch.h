// The arguments that describe a batch to attention over a paged cache.
#pragma once

#include <array>

#include "core/attention/paged.h"
#include "torch/support/argument.h"

namespace cpu_ops {

struct PagedBatchArguments {
  PagedBatchArguments(const char* op, Tensor block_table, Tensor query_start_loc, Tensor seq_lens)
      : lengths(op, "seq_lens", std::move(seq_lens)),
        starts(op, "query_start_loc", std::move(query_start_loc)),
        table(op, "block_table", std::move(block_table)) {
    const Index requests = lengths.with_dims(1, "[requests]").as_integers(ScalarType::Int).size(0);
    starts.with_shape(std::array{requests + 1}, "[requests + 1]").as_integers(ScalarType::Int);
    table.with_dims(2, "[requests, blocks]").as_integers(ScalarType::Int);
    if (table.size(0) < requests)
      table.refuse(" has ", table.size(0), " rows, but seq_lens has ", requests, " requests");
  }

  [[nodiscard]] PagedBatch batch(const Argument& query, const Tensor& out) const {
    return {
        .tokens = query.size(0),
        .query = query.heads(),
        .out = static_cast<std::byte*>(out.data_ptr()),
        .query_start_loc = starts.elements<const std::int32_t>(),
        .seq_lens = lengths.elements<const std::int32_t>(),
        .block_table = {table.elements<const std::int32_t>().data(), table.stride(0)},
        .table_width = table.size(1),
    };
  }

  Argument lengths;
  Argument starts;
  Argument table;
};

}  // namespace cpu_ops
