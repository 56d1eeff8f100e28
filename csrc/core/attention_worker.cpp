#include "core/attention_worker.h"

#include <algorithm>
#include <limits>

namespace cpu_ops {
namespace {

constexpr float kNoScore = -std::numeric_limits<float>::infinity();

Index mask_bytes(MaskKind kind, Index query_bytes) {
  if (kind == MaskKind::kQueryDtype) return query_bytes;
  return kind == MaskKind::kFloat32 ? 4 : 1;
}

}  // namespace

AttentionWorker::AttentionWorker(Arena& arena, const Kernels& kernels, const Attention& call, Index max_rows)
    : kernels_(kernels.attention[call.cache ? static_cast<int>(call.cache->format) : 0]),
      bytes_(kernels.element_bytes),
      call_(call),
      stride_(state_stride(call)),
      queries_(arena.take<std::byte>(max_rows * stride_ * kernels_.left_bytes)),
      row_info_(arena.take<QueryRow>(max_rows)),
      total_(arena.take<float>(max_rows * stride_)),
      partial_(arena.take<float>(max_rows * stride_)),
      staged_(arena.take<std::byte>(call.cache ? 0 : 2 * kTileTokens * call.head_size * kernels.element_bytes)) {}

void AttentionWorker::run_whole(const RowBlock& block) {
  load(block);
  const Interval spans = block.spans();
  attend_span(block, spans.begin, total_);
  for (Index span = spans.begin + 1; span < spans.end; ++span) {
    attend_span(block, span, partial_);
    merge(block, total_, partial_);
  }
  store(block, total_);
}

void AttentionWorker::load(const RowBlock& block) {
  const Request& request = *block.request;
  for (Index i = 0; i < block.rows.size(); ++i) {
    const Index query = (block.rows.begin + i) / call_.group();
    const Index head = block.kv_head * call_.group() + (block.rows.begin + i) % call_.group();
    kernels_.stage({request.query.at(query, head, bytes_), 0}, 1, call_.head_size,
                   {queries_ + i * stride_ * kernels_.left_bytes, 0});
    const Interval visible = call_.visible(request, query);
    row_info_[i] = {
        .begin = visible.begin,
        .end = visible.end,
        .position = request.first_position + query,
        .slope = call_.slopes ? call_.slopes[head] : 0,
        .mask = request.mask.data ? request.mask.at(query, head, mask_bytes(call_.scoring.mask, bytes_)) : nullptr,
    };
  }
}

void AttentionWorker::attend_span(const RowBlock& block, Index span, float* states) {
  clear(block, states);
  const Index begin = max(block.tokens.begin, span * kSpanTokens);
  const Index end = min(block.tokens.end, (span + 1) * kSpanTokens);
  for (Index start = round_down(begin, kTileTokens); start < end; start += kTileTokens) {
    AttentionTile tile = {
        .queries = {queries_, stride_},
        .row_info = row_info_,
        .states = {states, stride_},
        .rows = block.rows.size(),
        .start = start,
        .runs = runs_,
        .scoring = call_.scoring,
    };
    if (call_.cache) tile.scoring.scale *= call_.cache->key_scale / kernels_.gain;
    const Interval tokens = {max(start, round_down(begin, kPanel)), min(end, start + kTileTokens)};
    call_.cache ? find_paged(block, tokens, tile) : stage_dense(block, tokens, tile);
    kernels_.attend(tile);
  }
}

void AttentionWorker::find_paged(const RowBlock& block, Interval tokens, AttentionTile& tile) {
  const KvCache& cache = *call_.cache;
  const Index size = cache.shape.size;
  const auto block_at = [&](Index token) {
    return cache.memory.at(block.request->blocks[token / size], block.kv_head, kernels_.cache_bytes);
  };
  tile.shape = cache.shape;
  for (Index token = tokens.begin; token < tokens.end;) {
    const Index count = min(size - token % size, tokens.end - token);
    runs_[tile.run_count++] = {block_at(token), token % size, token, count};
    token += count;
  }
  if (tokens.end < block.tokens.end) {
    tile.next_block = block_at(tokens.end);
    tile.next_offset = tokens.end % size;
  }
}

void AttentionWorker::stage_dense(const RowBlock& block, Interval tokens, AttentionTile& tile) {
  const Request& request = *block.request;
  tile.shape = {kTileTokens, call_.head_size};
  runs_[tile.run_count++] = {staged_, 0, tokens.begin, tokens.size()};
  kernels_.write({
      .keys = {request.keys.at(tokens.begin, block.kv_head, bytes_), request.keys.token_stride},
      .values = {request.values.at(tokens.begin, block.kv_head, bytes_), request.values.token_stride},
      .block = staged_,
      .shape = tile.shape,
      .count = tokens.size(),
  });
}

void AttentionWorker::clear(const RowBlock& block, float* states) const {
  std::fill_n(states, block.rows.size() * stride_, 0.0F);
  for (Index i = 0; i < block.rows.size(); ++i) states[i * stride_ + kStateMax] = kNoScore;
}

void AttentionWorker::merge(const RowBlock& block, float* states, const float* later) const {
  for (Index i = 0; i < block.rows.size(); ++i) {
    kernels_.merge(states + i * stride_, later + i * stride_, call_.head_size);
  }
}

void AttentionWorker::store(const RowBlock& block, const float* states) const {
  const float value_scale = call_.cache ? call_.cache->value_scale / kernels_.gain : 1;
  for (Index i = 0; i < block.rows.size(); ++i) {
    const Index query = (block.rows.begin + i) / call_.group();
    const Index head = block.kv_head * call_.group() + (block.rows.begin + i) % call_.group();
    kernels_.normalize(states + i * stride_, call_.sinks ? call_.sinks[head] : kNoScore, value_scale, call_.head_size,
                       block.request->out.at(query, head, bytes_));
  }
}

}  // namespace cpu_ops
