#include "core/attention/worker.h"

#include <algorithm>
#include <limits>

namespace cpu_ops {
namespace {

constexpr float kNoScore = -std::numeric_limits<float>::infinity();

// The slots of a packed tile. With exactly kTileTokens, its panels of values would be a multiple of 4096 bytes apart,
// and so compete for the same sets of L1 while they are written.
constexpr Index kPackedTileSlots = kTileTokens + kPanel;

Index mask_bytes(MaskKind kind, Index query_bytes) {
  if (kind == MaskKind::kQueryDtype) return query_bytes;
  return kind == MaskKind::kFloat32 ? 4 : 1;
}

// The tokens of the tile at `start` that a block attends to, extended back to the start of a panel.
Interval tokens_of(const QueryBlock& block, Index start) {
  return {max(start, round_down(block.tokens.begin, kPanel)), min(block.tokens.end, start + kTileTokens)};
}

// One head of dense keys or values, from `token` on.
Rows<const std::byte> rows_from(const Heads<const std::byte>& heads, Index token, Index head, Index element_bytes) {
  return {heads.at(token, head, element_bytes), heads.token_stride};
}

struct RowOwner {
  const Request& request;
  Index query;
  Index head;
};

RowOwner locate(const AttentionLayer& layer, const QueryBlock& block, Index row_in_block) {
  const Index ratio = layer.gqa_ratio();
  const Index row = block.rows.begin + row_in_block;
  const Index queries = block.request->queries;  // Only the rows of a stack go past those of its first request.
  return {block.request[row / ratio / queries], row / ratio % queries, block.kv_head * ratio + row % ratio};
}

}  // namespace

AttentionWorker::AttentionWorker(Arena& arena, const Context& context, const AttentionLayer& layer, Index max_rows)
    : kernels_(context.kernels(layer.dtype).attention[layer.cache ? static_cast<int>(layer.cache->format) : 0]),
      bytes_(element_bytes(layer.dtype)),
      layer_(layer),
      stride_(state_stride(layer)),
      queries_(arena.take<std::byte>(max_rows * stride_ * kernels_.query_bytes)),
      row_info_(arena.take<QueryRow>(max_rows)),
      total_(arena.take<float>(max_rows * stride_)),
      partial_(arena.take<float>(max_rows * stride_)),
      dense_tile_(arena.take<std::byte>(
          layer.cache && !layer.is_latent() ? 0 : 2 * kPackedTileSlots * layer.head_size * bytes_)),
      tile_masks_(arena.take<std::byte>(layer.mask_is_per_row ? max_rows * kTileTokens * sizeof(float) : 0)) {}

void AttentionWorker::run_whole(const QueryBlock& block, NextBlock next_block) {
  for (Index i = 0; i < block.pieces(); ++i) {
    const QueryBlock piece = block.piece(i);
    const bool is_last = i + 1 == block.pieces();
    const QueryBlock next_piece = is_last ? piece : block.piece(i + 1);
    const auto next = [&] { return is_last ? next_block() : &next_piece; };
    load_queries(piece);
    Interval partitions = piece.partitions();
    if (i == 0) attend_partition(piece, partitions.begin++, total_, next);
    for (Index partition = partitions.begin; partition < partitions.end; ++partition) {
      attend_partition(piece, partition, partial_, next);
      merge(piece, total_ + block.first_row_of(i) * stride_, partial_);
    }
  }
  store(block, total_);
}

void AttentionWorker::load_queries(const QueryBlock& block) {
  for (Index i = 0; i < block.rows.size(); ++i) {
    const auto [request, query, head] = locate(layer_, block, i);
    kernels_.pack_queries({request.query.at(query, head, bytes_), 0}, 1, layer_.head_size,
                          {queries_ + i * stride_ * kernels_.query_bytes, 0});
    // The rows of one head lie too far apart for the CPU to fetch them ahead of store().
    for (Index at = 0; at < layer_.value_size() * bytes_; at += kCacheLine) {
      __builtin_prefetch(request.out.at(query, head, bytes_) + at, 1);
    }
    // The kernel needs bounds that never decrease from row to row. The contexts of a stack may end in any order.
    const Interval visible = block.stacked > 0 ? block.tokens : layer_.visible(request, query);
    row_info_[i] = {
        .begin = visible.begin,
        .end = visible.end,
        .position = request.first_position + query,
        .slope = layer_.slopes ? layer_.slopes[head] : 0,
        .mask = mask_of(request, query, head, i),
    };
  }
}

const std::byte* AttentionWorker::mask_of(const Request& request, Index query, Index head, Index row) {
  if (!request.mask.data) return nullptr;
  const Index bytes = mask_bytes(layer_.scoring.mask, bytes_);
  const std::byte* const mask = request.mask.at(query, head, bytes);
  if (!layer_.mask_is_per_row) return mask;
  std::byte* const repeated = tile_masks_ + row * kTileTokens * bytes;
  for (Index token = 0; token < kTileTokens; ++token) std::copy_n(mask, bytes, repeated + token * bytes);
  return repeated;
}

void AttentionWorker::attend_partition(const QueryBlock& block, Index partition, float* states, NextBlock next_block) {
  clear(block, states);
  Segments segments;
  Segments next;
  AttentionTile tile = {
      .queries = {queries_, stride_},
      .row_info = row_info_,
      .states = {states, stride_},
      .rows = block.rows.size(),
      .segments = &segments,
      .next = &next,
      .shape = layer_.cache && !layer_.is_latent() ? layer_.cache->shape : packed_tile_shape(),
      .scoring = layer_.scoring,
  };
  if (layer_.cache) tile.scoring.scale *= layer_.cache->key_scale / kernels_.load_factor;
  const Interval tokens = block.within(partition).tokens;
  for (tile.start = round_down(tokens.begin, kTileTokens); tile.start < tokens.end; tile.start += kTileTokens) {
    tile.mask_start = layer_.mask_is_per_row ? 0 : tile.start;
    if (reads_in_place(block, tile)) {
      const Request& request = *block.request;
      kernels_.attend_in_place(tile, rows_from(request.keys, tile.start, block.kv_head, bytes_),
                               rows_from(request.values, tile.start, block.kv_head, bytes_));
      continue;
    }
    if (layer_.cache) {
      find_in_cache(block, tile.start, segments);
      find_to_prefetch(block, tile.start + kTileTokens, next_block, next);
      if (reads_latents_in_place(tile)) {
        kernels_.attend_latent(tile);
        continue;
      }
      if (layer_.is_latent()) pack_latent_tile(tile.start, segments);
    } else {
      pack_dense_tile(block, tile.start, segments);
      // The next tile is prefetched during this one's arithmetic. Packing is too short to hide it.
      tile.next_dense[0] = dense_tile_memory(block.request->keys, tile.start + kTileTokens, block.kv_head);
      tile.next_dense[1] = dense_tile_memory(block.request->values, tile.start + kTileTokens, block.kv_head);
    }
    kernels_.attend(tile);
  }
}

bool AttentionWorker::sees_whole(const AttentionTile& tile) const {
  return row_info_[tile.rows - 1].begin <= tile.start && row_info_[0].end >= tile.start + kTileTokens;
}

bool AttentionWorker::reads_in_place(const QueryBlock& block, const AttentionTile& tile) const {
  if (layer_.cache || tile.rows > kernels_.max_rows_in_place) return false;
  // The GEMM tells how B is stored from its strides, which are ambiguous if the values of neighbouring tokens overlap.
  return sees_whole(tile) && layer_.head_size % kPanel == 0 && block.request->values.token_stride != 1;
}

bool AttentionWorker::reads_latents_in_place(const AttentionTile& tile) const {
  const bool is_usual = layer_.head_size == kUsualLatent.head_size && layer_.value_size() == value_size(kUsualLatent);
  // With more rows, packing pays. On Zen 5, reading in place is 1.34 times as fast for 16 rows, and 0.97 for 64.
  return is_usual && kernels_.attend_latent && sees_whole(tile) && (tile.rows == kPanel || tile.rows == 2 * kPanel);
}

void AttentionWorker::find_in_cache(const QueryBlock& block, Index start, Segments& segments) const {
  const KvCache& cache = *layer_.cache;
  const Index size = cache.shape.size;
  segments.count = 0;
  for (auto [token, end] = tokens_of(block, start); token < end;) {
    const Index count = min(size - token % size, end - token);
    const std::byte* const memory =
        cache.memory.at(block.request->blocks[token / size], block.kv_head, kernels_.cache_bytes);
    segments.at[segments.count++] = {memory, token % size, token, count};
    token += count;
  }
}

// If the block's next tile is short or empty, its arithmetic could not hide the loads of the next block's first tile.
// So that one is prefetched instead, a tile earlier.
void AttentionWorker::find_to_prefetch(const QueryBlock& block, Index start, NextBlock next_block,
                                       Segments& segments) const {
  const QueryBlock* const next = block.tokens.end - start < kTileTokens / 2 ? next_block() : nullptr;
  next ? find_in_cache(*next, round_down(next->tokens.begin, kTileTokens), segments)
       : find_in_cache(block, start, segments);
}

void AttentionWorker::pack_dense_tile(const QueryBlock& block, Index start, Segments& segments) const {
  const Request& request = *block.request;
  const Interval tokens = tokens_of(block, start);
  segments.count = 1;
  segments.at[0] = {dense_tile_, 0, tokens.begin, tokens.size()};
  kernels_.write({
      .keys = rows_from(request.keys, tokens.begin, block.kv_head, bytes_),
      .values = rows_from(request.values, tokens.begin, block.kv_head, bytes_),
      .block = dense_tile_,
      .shape = packed_tile_shape(),
      .count = tokens.size(),
  });
}

// The two GEMMs need a token's latent in two different orders, so the cache holds neither.
void AttentionWorker::pack_latent_tile(Index start, Segments& segments) const {
  for (Segment& segment : std::span(segments.at, segments.count)) {
    const Rows<const std::byte> latents = {segment.block + segment.offset * layer_.head_size * bytes_,
                                           layer_.head_size};
    segment.block = dense_tile_;
    segment.offset = segment.start - start;
    kernels_.write({latents, latents, dense_tile_, packed_tile_shape(), segment.offset, segment.count});
  }
}

BlockShape AttentionWorker::packed_tile_shape() const {
  return {kPackedTileSlots, layer_.head_size, layer_.head_size - layer_.value_size()};
}

Prefetch AttentionWorker::dense_tile_memory(const Heads<const std::byte>& heads, Index start, Index kv_head) const {
  return {heads.at(start, kv_head, bytes_), layer_.head_size * bytes_, kTileTokens, heads.token_stride * bytes_};
}

void AttentionWorker::clear(const QueryBlock& block, float* states) const {
  std::fill_n(states, block.rows.size() * stride_, 0.0F);
  for (Index i = 0; i < block.rows.size(); ++i) states[i * stride_ + kStateMax] = kNoScore;
}

void AttentionWorker::merge(const QueryBlock& block, float* states, const float* later) const {
  for (Index i = 0; i < block.rows.size(); ++i) {
    kernels_.merge(states + i * stride_, later + i * stride_, layer_.value_size());
  }
}

void AttentionWorker::store(const QueryBlock& block, const float* states) const {
  const float value_scale = layer_.cache ? layer_.cache->value_scale / kernels_.load_factor : 1;
  for (Index i = 0; i < block.rows.size(); ++i) {
    const auto [request, query, head] = locate(layer_, block, i);
    kernels_.normalize(states + i * stride_, layer_.sinks ? layer_.sinks[head] : kNoScore, value_scale,
                       layer_.value_size(), request.out.at(query, head, bytes_));
  }
}

}  // namespace cpu_ops
