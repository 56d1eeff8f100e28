// The loops that one thread runs for a block of rows: over the partitions of their context, and over the tiles of each
// partition.
#pragma once

#include "core/attention/schedule.h"
#include "core/parallel/arena.h"

namespace cpu_ops {

class AttentionWorker {
 public:
  // Returns the block that this worker will run after its present one, or null. Calling it reserves that block, so the
  // worker calls it as late as prefetching allows.
  using NextBlock = FunctionRef<const QueryBlock*()>;

  // Takes its buffers from `arena`, for blocks of up to `max_rows`.
  AttentionWorker(Arena& arena, const Context& context, const AttentionLayer& layer, Index max_rows);

  // The floats from one row's softmax state to the next.
  static Index state_stride(const AttentionLayer& layer) { return kStateValues + round_up(layer.head_size, kPanel); }

  // Runs a block from its queries to its outputs.
  void run_whole(const QueryBlock& block, NextBlock next_block);

  // The steps of run_whole, for a block whose partitions go to different workers. `states` has a state for each row.
  void load_queries(const QueryBlock& block);
  void attend_partition(const QueryBlock& block, Index partition, float* states, NextBlock next_block);
  void clear(const QueryBlock& block, float* states) const;
  void merge(const QueryBlock& block, float* states, const float* later) const;
  void store(const QueryBlock& block, const float* states) const;

 private:
  const std::byte* mask_of(const Request& request, Index query, Index head, Index row);

  [[nodiscard]] bool reads_in_place(const QueryBlock& block, const AttentionTile& tile) const;
  [[nodiscard]] bool reads_latents_in_place(const AttentionTile& tile) const;
  [[nodiscard]] bool sees_whole(const AttentionTile& tile) const;

  // Each of these three sets `segments` to where the tile that begins at token `start` is.
  void find_in_cache(const QueryBlock& block, Index start, Segments& segments) const;
  void find_to_prefetch(const QueryBlock& block, Index start, NextBlock next_block, Segments& segments) const;
  void pack_dense_tile(const QueryBlock& block, Index start, Segments& segments) const;

  // Packs segments of a latent cache, and points them to the copy.
  void pack_latent_tile(Index start, Segments& segments) const;

  [[nodiscard]] BlockShape packed_tile_shape() const;
  [[nodiscard]] Prefetch dense_tile_memory(const Heads<const std::byte>& heads, Index start, Index kv_head) const;

  const AttentionKernels& kernels_;
  Index bytes_;  // Of an element of the queries.
  const AttentionLayer& layer_;
  Index stride_;  // Of both the packed queries and the states.
  std::byte* queries_;
  QueryRow* row_info_;
  float* total_;           // The states of all partitions so far.
  float* partial_;         // The states of the present partition.
  std::byte* dense_tile_;  // A tile of dense or latent keys and values, in the layout of a cache block.
  std::byte* tile_masks_;  // If the mask is per row: each row's element, repeated for one tile.
};

}  // namespace cpu_ops
