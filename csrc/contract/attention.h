// The kernels behind attention. They compute an online softmax, as FlashAttention does: the context is read one tile
// of tokens at a time, and each query keeps a running maximum, sum and weighted sum of values.
#pragma once

#include "contract/gemm.h"

namespace cpu_ops {

inline constexpr Index kMaxHeadSize = 576;

// The tokens in a tile. Tiles start at multiples of this, so a query's result does not depend on how its prompt was
// chunked. Changing it changes the bits of results.
inline constexpr Index kTileTokens = 128;

enum class CacheFormat : std::uint8_t { kLikeQuery, kFloat8E4M3, kFloat8E5M2 };
inline constexpr int kCacheFormats = 3;

// The keys and values of one KV head in one cache block: 2 * size * head_size elements. Their order depends on the ISA.
struct BlockShape {
  Index size = 0;  // In tokens. A multiple of kPanel.
  Index head_size = 0;

  // In latent attention, a token's value is its key without this many elements at the end. Elsewhere it is 0.
  Index key_only_size = 0;
};

static constexpr Index value_size(BlockShape shape) { return shape.head_size - shape.key_only_size; }

// Copies `count` tokens of one KV head to consecutive slots of a block, from slot `offset` on.
struct CacheWrite {
  Rows<const std::byte> keys;
  Rows<const std::byte> values;
  std::byte* block = nullptr;
  BlockShape shape;
  Index offset = 0;
  Index count = 0;
  float key_scale = 1;  // A float8 cache holds keys and values divided by these.
  float value_scale = 1;

  // Where the caller will write next, if anywhere. The kernel may prefetch that token's places.
  const std::byte* next_block = nullptr;
  Index next_offset = 0;
};

// Tokens [start, start + count) of a context, which lie in one block from slot `offset` on.
// `start` and `offset` are multiples of kPanel.
struct Segment {
  const std::byte* block = nullptr;
  Index offset = 0;
  Index start = 0;
  Index count = 0;
};

// Where the tokens of one tile are, in order. A tile has several segments if blocks are smaller than tiles.
struct Segments {
  Segment at[kTileTokens / kPanel];
  Index count = 0;
};

// A row is one head of one query token.
struct QueryRow {
  Index begin = 0;  // The row attends to tokens [begin, end). Neither bound decreases from one row to the next.
  Index end = 0;
  Index position = 0;               // Of the query in its context.
  float slope = 0;                  // ALiBi adds slope * (token - position) to each score.
  const std::byte* mask = nullptr;  // One element for each token. See AttentionTile::mask_start.
};

// Masks are for dense attention only. A float mask is added to the scores.
enum class MaskKind : std::uint8_t { kNone, kBool, kFloat32, kQueryDtype };

// How the dot product of a query and a key becomes a score.
struct Scoring {
  float scale = 1;
  float softcap = 0;  // 0 for none.
  MaskKind mask = MaskKind::kNone;
};

// The softmax state of a row is an array of floats, with these offsets:
//
//   | max score | sum of exp(score - max) | unused | sum of exp(score - max) * value, padded to whole panels |
//
// Before the first token it is {-infinity, 0, zeros}.
inline constexpr Index kStateMax = 0;
inline constexpr Index kStateSum = 1;
inline constexpr Index kStateValues = kPanel;

// Adds one tile of tokens to the softmax states of `rows` rows.
struct AttentionTile {
  Rows<const std::byte> queries;  // Packed by AttentionKernels::pack_queries.
  const QueryRow* row_info = nullptr;
  Rows<float> states;
  Index rows = 0;
  Index start = 0;                     // The tile's first token.
  Index mask_start = 0;                // The index of that token's element in each row's mask.
  const Segments* segments = nullptr;  // They cover every token of the tile that any of the rows attends to.
  const Segments* next = nullptr;      // The tile to prefetch. It has no segments if there is none.
  Prefetch next_dense[2];              // For dense attention instead: the next tile's keys, and its values.
  BlockShape shape;
  Scoring scoring;
};

// The latent of DeepSeek, and of the models that follow it.
inline constexpr BlockShape kUsualLatent = {.head_size = 576, .key_only_size = 64};

struct AttentionKernels {
  Index cache_bytes;  // The size of an element of the cache.

  // The fastest way to widen float8 E4M3 leaves its value multiplied by this power of two. The caller divides it out of
  // the softmax scale and the value scale, where that is free. It is 1 for the other formats.
  float load_factor;

  // Queries are the A operand of the first GEMM, so they are packed. query_bytes is the size of a packed element.
  Index query_bytes;
  void (*pack_queries)(Rows<const std::byte> queries, Index rows, Index head_size, Rows<std::byte> packed);

  void (*write)(const CacheWrite&);
  void (*attend)(const AttentionTile&);

  // Gives the bits of `attend`, but reads the tile's keys and values from dense arrays, and ignores its segments. There
  // must be at most max_rows_in_place rows, which all attend to the whole tile, and the head size must be a multiple of
  // kPanel. That limit is 0 for a float8 cache, and where the ISA needs B to be packed.
  Index max_rows_in_place;
  void (*attend_in_place)(const AttentionTile&, Rows<const std::byte> keys, Rows<const std::byte> values);

  // Gives the bits of `attend` too, but its segments are blocks of a cache of kUsualLatent. There must be a multiple of
  // kPanel rows, which all attend to the whole tile. It is null where packing costs little beside the arithmetic.
  void (*attend_latent)(const AttentionTile&);

  // Merges the state of later tokens into the state of the tokens before them.
  void (*merge)(float* state, const float* later, Index head_size);

  // Divides a state's weighted values by its sum, and stores the result. `sink` is the score of an extra token whose
  // value is zero, or -infinity for none.
  void (*normalize)(const float* state, float sink, float value_scale, Index head_size, std::byte* out);
};

}  // namespace cpu_ops
