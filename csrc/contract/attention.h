// The kernels behind attention.
#pragma once

#include "contract/types.h"

namespace cpu_ops {

inline constexpr Index kMaxHeadSize = 576;

// Softmax advances by tiles of this many tokens, which start at multiples of it.
inline constexpr Index kTileTokens = 128;

enum class CacheFormat : std::uint8_t { kLikeQuery, kFloat8E4M3, kFloat8E5M2 };
inline constexpr int kCacheFormats = 3;

// One head's share of a cache block: 2 * size * head_size elements, in an order that is the ISA's own.
struct BlockShape {
  Index size = 0;  // A multiple of kPanel.
  Index head_size = 0;
};

// Copies `count` tokens of one head to consecutive slots of a block.
struct CacheWrite {
  Rows<const std::byte> keys;
  Rows<const std::byte> values;
  std::byte* block = nullptr;
  BlockShape shape;
  Index offset = 0;
  Index count = 0;
  float key_scale = 1;  // A float8 cache holds keys and values divided by these.
  float value_scale = 1;
};

// Tokens [start, start + count) of a context, at slots from `offset` on in `block`.
// `start` and `offset` are multiples of kPanel.
struct Run {
  const std::byte* block = nullptr;
  Index offset = 0;
  Index start = 0;
  Index count = 0;
};

// Those of one tile, in order.
struct Runs {
  Run at[kTileTokens / kPanel];
  Index count = 0;
};

// A row is one head of one query token.
struct QueryRow {
  Index begin = 0;  // The row sees tokens [begin, end). Neither bound falls from one row to the next.
  Index end = 0;
  Index position = 0;
  float slope = 0;                  // ALiBi adds slope * (token - position).
  const std::byte* mask = nullptr;  // An element for each token of the context.
};

enum class MaskKind : std::uint8_t { kNone, kBool, kFloat32, kQueryDtype };

struct Scoring {
  float scale = 1;
  float softcap = 0;  // 0 for none.
  MaskKind mask = MaskKind::kNone;
};

// A row's softmax over some tokens is a row of floats: this header, then the values' sum under the weights
// exp(score - max), rounded up to whole panels. With no tokens it is {-infinity, 0, zeros}.
inline constexpr Index kStateMax = 0;
inline constexpr Index kStateSum = 1;
inline constexpr Index kStateValues = kPanel;

// Folds one tile of tokens into the states of `rows` rows.
struct AttentionTile {
  Rows<const std::byte> queries;  // As AttentionKernels::stage leaves them.
  const QueryRow* row_info = nullptr;
  Rows<float> states;
  Index rows = 0;
  Index start = 0;
  const Runs* runs = nullptr;  // They cover all that the rows see of the tile.
  const Runs* next = nullptr;  // Where the caller goes on: a hint for prefetching.
  BlockShape shape;
  Scoring scoring;
};

struct AttentionKernels {
  Index cache_bytes;  // Of an element.
  float gain;         // The kernels see each key and value as this many times what the cache holds.

  // As in LinearKernels.
  Index left_bytes;
  void (*stage)(Rows<const std::byte> in, Index rows, Index depth, Rows<std::byte> left);

  void (*write)(const CacheWrite&);
  void (*attend)(const AttentionTile&);

  // Folds the state of later tokens into that of earlier ones.
  void (*merge)(float* state, const float* later, Index head_size);

  // Divides a state out. `sink` is the score of a token whose value is zero; -infinity for none.
  void (*normalize)(const float* state, float sink, float value_scale, Index head_size, std::byte* out);
};

}  // namespace cpu_ops
