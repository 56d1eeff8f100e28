// The paged KV cache, and writing to it.
#pragma once

#include <span>

#include "core/context.h"

namespace cpu_ops {

// A view of elements [tokens, heads, head_size], whose last axis is contiguous.
template <class Byte>
struct Heads {
  Byte* data = nullptr;
  Index token_stride = 0;
  Index head_stride = 0;

  [[nodiscard]] Byte* at(Index token, Index head, Index element_bytes) const {
    return data + (token * token_stride + head * head_stride) * element_bytes;
  }
};

struct KvCache {
  Dtype dtype = Dtype::kFloat32;  // Of the queries, keys and values that it is used with. It may itself be float8.
  Index blocks = 0;
  Index heads = 0;
  BlockShape shape;
  Heads<std::byte> memory;  // Its first axis counts blocks, not tokens.
  CacheFormat format = CacheFormat::kLikeQuery;
  float key_scale = 1;
  float value_scale = 1;

  // A latent cache has one head. A block holds each token's key once, as [size][head_size], on every ISA.
  [[nodiscard]] bool is_latent() const { return shape.key_only_size > 0; }
};

// A slot is block * block size + offset, or -1 to skip a token. This refuses any other.
void check_slots(const KvCache& cache, std::span<const Index> slots);

// Cuts the writing of a step's keys and values into tasks. The slots must have been checked.
//
// A task writes one head of every nth block, so no two tasks write to the same cache line.
class KvWriter {
 public:
  // Returns the keys of one head for at most kPanel consecutive tokens.
  using KeysOf = FunctionRef<Rows<const std::byte>(Interval tokens, Index head)>;

  // `elements` is the work to share, in elements of keys. The arguments must outlive the writer.
  KvWriter(const Context& context, const KvCache& cache, std::span<const Index> slots, Index elements);

  [[nodiscard]] Index workers() const { return workers_; }
  [[nodiscard]] Index tasks() const { return cache_.heads * tasks_per_head_; }

  void run(Index task, KeysOf keys_of, Heads<const std::byte> values) const;

 private:
  [[nodiscard]] Interval next_run(Index task, Index token) const;

  const KvCache& cache_;
  const AttentionKernels& kernels_;
  std::span<const Index> slots_;
  Index workers_;
  Index tasks_per_head_;
};

// Writes token i to slot slots[i]. If several tokens have the same slot, the last one wins. It refuses a bad slot
// before it writes anything, and allocates nothing.
void write_kv_cache(const Context& context, const KvCache& cache, Heads<const std::byte> keys,
                    Heads<const std::byte> values, std::span<const Index> slots);

// The same for a latent cache. `latents` is [tokens, head_size].
void write_latent_cache(const KvCache& cache, Rows<const std::byte> latents, std::span<const Index> slots);

}  // namespace cpu_ops
