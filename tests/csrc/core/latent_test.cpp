#include <numeric>

#include "buffer.h"
#include "core/attention/paged.h"
#include "harness.h"

namespace cpu_ops::test {
namespace {

// Ordinary attention has tests of its own. Given the latents as both keys and values, it computes the same sums.
void check(const Context& context, Dtype dtype, Index heads, Index queries, Index length, BlockShape shape) {
  const Index size = shape.head_size;
  const Index blocks = ceil_div(length, shape.size);
  const Buffer query = Buffer::random(dtype, queries * heads * size);
  const Buffer latents = Buffer::random(dtype, length * size);
  std::vector<std::int32_t> table(blocks);
  std::iota(table.rbegin(), table.rend(), 0);
  std::vector<Index> slots(length);
  for (Index i = 0; i < length; ++i) slots[i] = table[i / shape.size] * shape.size + i % shape.size;

  const auto run = [&](const BlockShape& with) {
    const Index block_elements = with.size * size * (with.key_only_size > 0 ? 1 : 2);
    const Buffer memory(dtype, blocks * block_elements);
    const KvCache cache = {dtype, blocks, 1, with, {memory.at(), block_elements, 0}};
    if (cache.is_latent()) {
      write_latent_cache(cache, {latents.at(), size}, slots);
    } else {
      write_kv_cache(context, cache, {latents.at(), size, 0}, {latents.at(), size, 0}, slots);
    }
    const Buffer out(dtype, queries * heads * value_size(with));
    const std::int32_t starts[] = {0, static_cast<std::int32_t>(queries)};
    const std::int32_t lengths[] = {static_cast<std::int32_t>(length)};
    paged_attention(context, {dtype, heads, 1, size, cache, {0.3F}, true},
                    {queries, {query.at(), heads * size, size}, out.at(), starts, lengths, {table.data(), 0}, blocks});
    return out;
  };
  const Buffer out = run(shape);
  const Buffer expected = run({shape.size, size});
  const Index width = value_size(shape);
  for (Index i = 0; i < out.size(); ++i)
    CHECK(out.bits(i) == expected.bits(i / width * size + i % width), i, size, length);
}

TEST(latent_attention_has_the_bits_of_ordinary_attention_to_the_latents) {
  for (const Dtype dtype : kAllDtypes) {
    check(context, dtype, 3, 1, 1, {16, 48, 16});
    check(context, dtype, 3, 5, 141, {16, 43, 6});
    check(with_threads(context, 3), dtype, 3, 1, quick() ? 150 : 1100, {48, 40, 8});
  }
  check(context, Dtype::kBFloat16, 16, 2, 170, {48, 576, 64});  // Some ISAs read its whole tiles in place.
}

}  // namespace
}  // namespace cpu_ops::test
