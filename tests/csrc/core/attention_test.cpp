#include <algorithm>
#include <cmath>
#include <numeric>

#include "buffer.h"
#include "core/attention/paged.h"
#include "core/attention/shared_prefix.h"
#include "harness.h"

namespace cpu_ops::test {
namespace {

struct Options {
  bool causal = true;
  Index window = 0;
  float softcap = 0;
  bool alibi = false;
  bool sinks = false;
  float scale = 0.4F;
};

// All tokens of one request, any range of which can be run as the queries. Its cache has its blocks in reverse order,
// and holds NaN wherever nothing was written.
struct History {
  Dtype dtype;
  Index length;
  Index heads;
  Index kv_heads;
  Index head_size;
  Index block_size = 16;
  Options options = {};

  Index blocks = ceil_div(length, block_size);
  Index width = heads * head_size;
  Index kv_width = kv_heads * head_size;
  Buffer query = Buffer::random(dtype, length* width, 2);
  Buffer key = Buffer::random(dtype, length* kv_width);
  Buffer value = Buffer::random(dtype, length* kv_width);
  Buffer memory = Buffer(dtype, blocks * block_size * 2 * kv_width);
  Buffer per_head = Buffer::random(Dtype::kFloat32, heads, 0.1);
  KvCache cache = {dtype,
                   blocks,
                   kv_heads,
                   {block_size, head_size},
                   {memory.at(), block_size * 2 * kv_width, block_size * 2 * head_size}};
  std::vector<std::int32_t> table = reversed(blocks);

  static std::vector<std::int32_t> reversed(Index count) {
    std::vector<std::int32_t> ids(count);
    std::iota(ids.rbegin(), ids.rend(), 0);
    return ids;
  }

  void write(const Context& context, Interval tokens) const {
    std::vector<Index> slots;
    for (Index t = tokens.begin; t < tokens.end; ++t)
      slots.push_back(table[t / block_size] * block_size + t % block_size);
    write_kv_cache(context, cache, {key.at(tokens.begin * kv_width), kv_width, head_size},
                   {value.at(tokens.begin * kv_width), kv_width, head_size}, slots);
  }

  [[nodiscard]] AttentionLayer layer() const {
    const auto* const floats = per_head.floats();
    return {.dtype = dtype,
            .heads = heads,
            .kv_heads = kv_heads,
            .head_size = head_size,
            .cache = cache,
            .scoring = {options.scale, options.softcap},
            .causal = options.causal,
            .window = options.window,
            .slopes = options.alibi ? floats : nullptr,
            .sinks = options.sinks ? floats : nullptr};
  }

  // Runs one batch, with a request for each pair of neighbouring cuts. Its queries are the tokens between the two.
  [[nodiscard]] Buffer run(const Context& context, const std::vector<Index>& cuts) const {
    std::vector<std::int32_t> starts;
    for (const Index cut : cuts) starts.push_back(static_cast<std::int32_t>(cut - cuts[0]));
    const std::vector<std::int32_t> lengths(cuts.begin() + 1, cuts.end());
    const Buffer out(dtype, starts.back() * width);
    paged_attention(context, layer(),
                    {starts.back(),
                     {query.at(cuts[0] * width), width, head_size},
                     out.at(),
                     starts,
                     lengths,
                     {table.data(), 0},
                     blocks});
    return out;
  }

  [[nodiscard]] Buffer run_dense(const Context& context, Index first) const {
    const Buffer out(dtype, (length - first) * width);
    const Request request = {.queries = length - first,
                             .length = length,
                             .first_position = first,
                             .query = {query.at(first * width), width, head_size},
                             .out = {out.at(), width, head_size},
                             .keys = {key.at(), kv_width, head_size},
                             .values = {value.at(), kv_width, head_size}};
    AttentionLayer dense = layer();
    dense.cache.reset();
    attention(context, dense, {&request, 1});
    return out;
  }

  // Compares the outputs of the last tokens with float64.
  [[nodiscard]] Index count_wrong(const Context& context, const Buffer& out) const {
    const double weight_roundoff = context.kernels(dtype).gemm.a_bytes == 2 ? 0x1p-8 : 0;
    const std::vector<double> keys = key.values();
    const std::vector<double> values = value.values();
    const Index first = length - out.size() / width;
    Index wrong = 0;
    for (Index row = 0; row < out.size() / head_size; ++row) {
      const Index position = first + row / heads;
      const Index head = row % heads;
      const Index kv = head / (heads / kv_heads) * head_size;
      std::vector<double> q(head_size);
      for (Index d = 0; d < head_size; ++d) q[d] = query[position * width + head * head_size + d];

      std::vector<double> scores(length, -INFINITY);
      double largest = options.sinks ? per_head[head] : -INFINITY;
      double magnitude = 0;
      for (Index t = 0; t < length; ++t) {
        if ((options.causal && t > position) || (options.window > 0 && std::abs(t - position) >= options.window))
          continue;
        double score = 0;
        double size = 0;
        for (Index d = 0; d < head_size; ++d) {
          score += q[d] * keys[t * kv_width + kv + d] * options.scale;
          size += std::abs(q[d] * keys[t * kv_width + kv + d] * options.scale);
        }
        if (options.softcap > 0) score = options.softcap * std::tanh(score / options.softcap);
        scores[t] = score + (options.alibi ? per_head[head] * static_cast<double>(t - position) : 0);
        largest = std::max(largest, scores[t]);
        magnitude = std::max(magnitude, size * (2 * std::sqrt(head_size) + 8) + 4 * std::abs(scores[t]));
      }
      double total = options.sinks ? std::exp(per_head[head] - largest) : 0;
      for (double& score : scores) total += score = std::exp(score - largest);

      // An error in a score is a relative error in its weight, and in the total.
      const double roundoff = 2 * ((magnitude + 2 * std::sqrt(length) + 8) * 0x1p-24 + weight_roundoff);
      for (Index d = 0; d < head_size; ++d) {
        double exact = 0;
        double slack = 0;
        for (Index t = 0; t < length; ++t) {
          exact += scores[t] / total * values[t * kv_width + kv + d];
          slack += scores[t] / total * std::abs(values[t * kv_width + kv + d]) * roundoff;
        }
        wrong +=
            std::abs(out[row * head_size + d] - exact) <= slack + half_step(dtype, std::abs(exact) + slack) ? 0 : 1;
      }
    }
    return wrong;
  }

  void check(const Context& context, Index queries) const {
    write(context, {0, length});
    const Buffer out = run(context, {length - queries, length});
    CHECK(count_wrong(context, out) == 0, static_cast<int>(dtype), length, queries, heads, head_size, block_size,
          options.window);
    CHECK(run_dense(context, length - queries).same_as(out), static_cast<int>(dtype), length, queries, head_size);
  }
};

TEST(head_sizes_round_every_panel_edge) {
  for (const Dtype dtype : kAllDtypes) {
    for (const Index size : {1, 2, 7, 8, 15, 16, 17, 31, 33, 40, 64, 80, 100, 128, 256, 512, 575, 576}) {
      History{dtype, 19, 2, 1, size}.check(context, size > 100 ? 1 : 4);
    }
  }
}

TEST(lengths_round_every_block_tile_and_partition_edge) {
  for (const Dtype dtype : kAllDtypes) {
    for (const Index edge : {Index{2}, kPanel, Index{48}, kTileTokens, kPartitionTokens, 2 * kPartitionTokens}) {
      for (const Index length : {edge - 1, edge, edge + 1}) {
        for (const Index block_size : {16, 48, 256}) {
          if (quick() && (edge > kPartitionTokens || block_size == 256)) continue;
          History{dtype, length, 2, 1, 16, block_size}.check(context, min(length, 3));
        }
      }
    }
  }
}

// Dense attention reads whole tiles in place for a few rows, and packs the tiles at the edges.
TEST(few_rows_of_dense_attention_have_the_bits_of_paged_attention) {
  for (const Dtype dtype : kAllDtypes) {
    for (const Options& options : {Options{}, Options{.window = 257, .softcap = 2, .alibi = true, .sinks = true}}) {
      for (const Index length : {384, 385}) {
        History{dtype, length, 2, 2, quick() ? 16 : 80, 16, options}.check(context, 1);
        History{dtype, length, 2, 1, 32, 16, options}.check(context, 1);
        History{dtype, length, 1, 1, 16, 16, options}.check(context, 2);
      }
    }
    for (Index ratio = 3; ratio <= context.kernels(dtype).attention[0].max_rows_in_place + 1; ++ratio) {
      History{dtype, 257, ratio, 1, 32, 16}.check(context, 1);
    }
  }
}

TEST(every_gqa_ratio_is_right) {
  for (const Dtype dtype : kAllDtypes) {
    for (Index ratio = 1; ratio <= 2 * context.kernels(dtype).gemm.mr + 1; ++ratio) {
      History{dtype, 70, 2 * ratio, 2, quick() ? 16 : 80, 64}.check(context, 1);
      History{dtype, 9, ratio, 1, 16}.check(context, 9);
    }
  }
}

constexpr Options kVariants[] = {
    {.causal = false},
    {.window = 1},
    {.window = 10},
    {.window = 129, .sinks = true},
    {.causal = false, .window = 7},
    {.softcap = 1.5F, .alibi = true},
    {.causal = false, .alibi = true, .sinks = true, .scale = -0.3F},
    {.softcap = 30, .scale = 1e30F},
};

TEST(every_variant_is_right) {
  for (const Dtype dtype : kAllDtypes) {
    for (const Options& options : kVariants) {
      History{dtype, 640, 3, 1, 24, 32, options}.check(with_threads(context, 3), quick() ? 3 : 140);
      History{dtype, 21, 4, 2, 16, 16, options}.check(context, 21);
    }
  }
}

TEST(a_row_is_the_same_however_its_prompt_is_cut_and_on_any_threads) {
  for (const Dtype dtype : kAllDtypes) {
    for (const Options& options : {Options{}, Options{.window = 200, .softcap = 2, .alibi = true, .sinks = true}}) {
      const Index length = quick() ? 530 : 1100;
      const Index first = quick() ? 505 : 0;
      const History history = {dtype, length, quick() ? 3 : 7, 1, 24, 48, options};
      for (Index t = 0; t < length; t += 37) history.write(context, {t, min(length, t + 37)});
      const Buffer whole = history.run(context, {first, length});
      for (const Index threads : {1, 3, 7}) {
        const Context other = with_threads(context, threads);
        CHECK(history.run(other, {first, first + 1, 511, 512, 512, 513, length - 1, length}).same_as(whole), threads);
        CHECK(history.run(other, {length - 1, length}).same_as(whole, (length - 1 - first) * history.width), threads);
      }
    }
  }
}

TEST(one_long_request_goes_to_every_thread_in_bounded_rounds) {
  const History history = {Dtype::kBFloat16, 66 * kPartitionTokens + 5, 2, 1, 4, 128};
  history.write(context, {0, history.length});
  const std::vector<Index> cuts = {history.length - 1, history.length};
  CHECK(history.run(with_threads(context, 2), cuts).same_as(history.run(context, cuts)));

  const Request request = {.queries = 1, .length = 1 << 17, .first_position = (1 << 17) - 1};
  const AttentionLayer layer = {.heads = 8, .kv_heads = 1, .head_size = 128, .causal = true};
  QueryBlock block;
  const AttentionSchedule schedule = schedule_attention(with_threads(context, 64), layer, {&request, 1}, &block);
  CHECK(schedule.workers == 64 && schedule.whole.empty() && schedule.split.size() == 1 &&
        block.partitions().size() >= 4 * 64);
}

TEST(no_tuning_record_changes_a_bit_of_attention) {
  for (Index round = 0; round < (quick() ? 2 : 30); ++round) {
    const Index length = between(520, 1200);
    const History history = {kAllDtypes[round % kDtypes], length, 2 * between(1, 4), 2, 16};
    const Tuning tuning = random_tuning();
    Context tuned = with_threads(context, between(1, 4));
    tuned.tuning = &tuning;
    history.write(tuned, {0, length});
    const std::vector<Index> cuts = {length - 1 - up_to(quick() ? 8 : 100), length - 1, length};
    CHECK(history.run(tuned, cuts).same_as(history.run(context, cuts)), round);
  }
}

// Requests on one cache, each with a block table that follows the history's up to some token, and then goes its own
// way.
struct Family {
  struct Member {
    Index shared;  // Tokens, rounded down to whole blocks.
    std::int32_t length;
    std::int32_t queries;
  };

  Family(const History& history, const std::vector<Member>& members) : history(history) {
    for (const Member& member : members) {
      lengths.push_back(member.length);
      starts.push_back(starts.back() + member.queries);
      const Index shift = std::ssize(lengths);
      for (Index b = 0; b < history.blocks; ++b) {
        tables.push_back(history.table[b < member.shared / history.block_size ? b : (b + shift) % history.blocks]);
      }
    }
  }

  [[nodiscard]] Buffer run(const Context& context, Interval requests) const {
    std::vector<std::int32_t> from_zero;
    for (Index i = requests.begin; i <= requests.end; ++i) from_zero.push_back(starts[i] - starts[requests.begin]);
    const Buffer out(history.dtype, from_zero.back() * history.width);
    paged_attention(context, history.layer(),
                    {from_zero.back(),
                     {history.query.at(starts[requests.begin] * history.width), history.width, history.head_size},
                     out.at(),
                     from_zero,
                     std::span(lengths).subspan(requests.begin, requests.size()),
                     {&tables[requests.begin * history.blocks], history.blocks},
                     history.blocks});
    return out;
  }

  const History& history;
  std::vector<std::int32_t> starts = {0};
  std::vector<std::int32_t> lengths;
  std::vector<std::int32_t> tables;
};

TEST(requests_with_a_common_prefix_have_the_bits_that_they_have_alone) {
  const std::vector<Family::Member> members = {{1100, 1400, 1}, {0, 700, 1},     {1536, 1024, 1}, {600, 1536, 1},
                                               {1100, 1025, 2}, {1536, 1030, 1}, {1536, 1536, 0}, {1100, 1300, 2},
                                               {1536, 513, 2},  {511, 900, 1},   {1536, 1536, 1}, {1536, 512, 2}};
  constexpr Options kOptions[] = {{}, {.causal = false}, {.softcap = 2, .alibi = true, .sinks = true}, {.window = 600}};
  for (Index round = 0; round < (quick() ? 3 : 12); ++round) {
    const History history = {
        kAllDtypes[round % kDtypes],           1536, 2 * between(1, 3), 2, 8, round % 2 == 0 ? 16 : 48,
        kOptions[round % std::ssize(kOptions)]};
    history.write(context, {0, history.length});
    const Family family(history, members);
    for (const Index threads : {1, 7}) {
      Tuning tuning;
      tuning.attention_per_worker = 1;  // So that seven threads split the stacks.
      Context tuned = with_threads(context, threads);
      tuned.tuning = &tuning;
      const Buffer together = family.run(tuned, {0, std::ssize(members)});
      for (Index i = 0; i < std::ssize(members); ++i) {
        CHECK(family.run(context, {i, i + 1}).same_as(together, family.starts[i] * history.width), round, threads, i);
      }
    }
  }
}

TEST(a_common_prefix_is_read_once) {
  constexpr Index kBlocks = 40;
  const AttentionLayer layer = {
      .heads = 2, .kv_heads = 1, .head_size = 128, .cache = KvCache{.shape = {128, 128}}, .causal = true};
  // The even requests share 32 blocks. The odd ones share nothing.
  std::int32_t tables[16][kBlocks];
  std::vector<Request> requests;
  for (std::int32_t i = 0; i < 16; ++i) {
    for (std::int32_t b = 0; b < kBlocks; ++b) tables[i][b] = i % 2 == 0 && b < 32 ? b : (i + 1) * kBlocks + b;
    requests.push_back({.queries = 1, .length = 4096 + 100, .first_position = 4096 + 99, .blocks = tables[i]});
  }
  order_by_prefix(layer, requests);
  QueryBlock blocks[16];
  const AttentionSchedule schedule = schedule_attention(with_threads(context, 1), layer, requests, blocks);
  Index tokens_read = 0;
  for (const QueryBlock& block : schedule.whole) {
    for (Index i = 0; i < block.pieces(); ++i) tokens_read += block.piece(i).tokens.size();
  }
  CHECK(tokens_read == (1 + 8) * 4096 + 16 * 100, tokens_read);
}

TEST(a_nan_that_a_row_does_not_see_leaves_it_alone) {
  for (const Dtype dtype : kAllDtypes) {
    for (const Index poisoned : {20, 27, 127, 128}) {
      const History history = {dtype, 140, 3, 1, 20, 16, {.window = 6}};
      history.write(context, {0, 140});
      const Buffer clean = history.run(context, {0, 140});
      for (Index d = 0; d < 20; ++d) {
        history.key.set(poisoned * 20 + d, NAN);
        history.value.set(poisoned * 20 + d, d % 2 == 0 ? NAN : INFINITY);
      }
      history.write(context, {0, 140});
      const Buffer out = history.run(context, {0, 140});
      for (Index i = 0; i < out.size(); ++i) {
        const Index distance = i / history.width - poisoned;
        CHECK(distance >= 0 && distance < 6 ? std::isnan(out[i]) : out.bits(i) == clean.bits(i), poisoned, i);
      }
    }
  }
}

TEST(blocks_outside_the_window_are_neither_checked_nor_read) {
  History history = {Dtype::kBFloat16, 640, 2, 1, 16, 16, {.window = 10}};
  history.write(context, {629, 640});
  std::fill_n(history.table.begin(), 629 / 16, -7);
  CHECK(history.count_wrong(context, history.run(context, {638, 640})) == 0);
  CHECK(refusal([&] { static_cast<void>(history.run(context, {630, 640})); }) ==
        "cpu_ops.paged_attention: block_table[0, 38] is -7, but kv_cache has 40 blocks");
}

TEST(the_tolerance_notices_a_missing_token) {
  for (const Dtype dtype : kAllDtypes) {
    History history = {dtype, 30, 2, 1, 16, 16, {.window = 20, .scale = 0.1F}};
    history.write(context, {0, 30});
    const Buffer out = history.run(context, {29, 30});
    history.options.window = 19;
    CHECK(history.count_wrong(context, out) > out.size() / 2);
  }
}

// Keys and values that float8 holds exactly give the bits of a float32 cache.
TEST(a_float8_cache_is_read_and_written_exactly) {
  for (const CacheFormat format : {CacheFormat::kFloat8E4M3, CacheFormat::kFloat8E5M2}) {
    for (const Index head_size : {5, 16, 72}) {
      History history = {Dtype::kFloat32, 150, 3, 1, head_size, 32};
      for (const Buffer& buffer : {history.key, history.value}) {
        for (Index i = 0; i < buffer.size(); ++i) buffer.set(i, std::ldexp(std::round(buffer[i] * 7), -(i % 9)));
      }
      history.write(context, {0, 150});
      const Buffer expected = history.run(context, {141, 142, 150});

      const Guarded memory(history.memory.size());
      history.cache.memory.data = memory.data();
      history.cache.format = format;
      history.cache.key_scale = 2;
      history.cache.value_scale = 0.25;
      history.write(context, {0, 150});
      CHECK(history.run(context, {141, 142, 150}).same_as(expected), static_cast<int>(format), head_size);
    }
  }
}

}  // namespace
}  // namespace cpu_ops::test
