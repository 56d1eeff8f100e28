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

// What a block sees of the tile at `start`, from a panel's first token on.
Interval tokens_of(const RowBlock& block, Index start) {
  return {max(start, round_down(block.tokens.begin, kPanel)), min(block.tokens.end, start + kTileTokens)};
}

}  // namespace

AttentionWorker::AttentionWorker(Arena& arena, const Kernels& kernels, const Attention& call, Index max_rows,
                                 Following following)
    : kernels_(kernels.attention[call.cache ? static_cast<int>(call.cache->format) : 0]),
      bytes_(kernels.element_bytes),
      call_(call),
      stride_(state_stride(call)),
      queries_(arena.take<std::byte>(max_rows * stride_ * kernels_.left_bytes)),
      row_info_(arena.take<QueryRow>(max_rows)),
      total_(arena.take<float>(max_rows * stride_)),
      partial_(arena.take<float>(max_rows * stride_)),
      staged_(arena.take<std::byte>(call.cache ? 0 : 2 * kTileTokens * call.head_size * kernels.element_bytes)),
      following_(std::move(following)) {}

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
  Runs runs;
  Runs next;
  AttentionTile tile = {
      .queries = {queries_, stride_},
      .row_info = row_info_,
      .states = {states, stride_},
      .rows = block.rows.size(),
      .runs = &runs,
      .next = &next,
      .shape = call_.cache ? call_.cache->shape : BlockShape{kTileTokens, call_.head_size},
      .scoring = call_.scoring,
  };
  if (call_.cache) tile.scoring.scale *= call_.cache->key_scale / kernels_.gain;
  const Interval tokens = block.part(span).tokens;
  for (tile.start = round_down(tokens.begin, kTileTokens); tile.start < tokens.end; tile.start += kTileTokens) {
    if (call_.cache) {
      find_paged(block, tile.start, runs);
      find_next(block, tile.start + kTileTokens, next);
    } else {
      stage_dense(block, tile.start, runs);
    }
    kernels_.attend(tile);
  }
}

void AttentionWorker::find_paged(const RowBlock& block, Index start, Runs& runs) const {
  const KvCache& cache = *call_.cache;
  const Index size = cache.shape.size;
  runs.count = 0;
  for (auto [token, end] = tokens_of(block, start); token < end;) {
    const Index count = min(size - token % size, end - token);
    const Index id = block.request->blocks[token / size];
    runs.at[runs.count++] = {cache.memory.at(id, block.kv_head, kernels_.cache_bytes), token % size, token, count};
    token += count;
  }
}

// A short last tile has too little arithmetic to hide the following block's first, so that one is fetched in its stead.
void AttentionWorker::find_next(const RowBlock& block, Index start, Runs& runs) const {
  const RowBlock* const following = block.tokens.end - start < kTileTokens / 2 ? following_() : nullptr;
  following ? find_paged(*following, round_down(following->tokens.begin, kTileTokens), runs)
            : find_paged(block, start, runs);
}

void AttentionWorker::stage_dense(const RowBlock& block, Index start, Runs& runs) const {
  const Request& request = *block.request;
  const Interval tokens = tokens_of(block, start);
  runs.count = 1;
  runs.at[0] = {staged_, 0, tokens.begin, tokens.size()};
  kernels_.write({
      .keys = {request.keys.at(tokens.begin, block.kv_head, bytes_), request.keys.token_stride},
      .values = {request.values.at(tokens.begin, block.kv_head, bytes_), request.values.token_stride},
      .block = staged_,
      .shape = {kTileTokens, call_.head_size},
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
