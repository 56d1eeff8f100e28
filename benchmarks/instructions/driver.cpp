// Runs one call of the core on one thread, by the protocol in docs/instruction-counts.md.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <map>
#include <numeric>

#include "core/attention/paged.h"
#include "core/linear/linear.h"
#include "core/platform/dispatch.h"
#include "core/weights/packed.h"
#include "core/weights/quantized.h"
#include "protocol.h"

namespace instructions {
namespace {

using namespace cpu_ops;
using Bfloat16s = std::vector<std::uint16_t>;

constexpr Dtype kDtype = Dtype::kBFloat16;
constexpr Index kBlockTokens = 128;  // vLLM's default.

template <class T>
std::byte* bytes_in(std::vector<T>& values) {
  return reinterpret_cast<std::byte*>(values.data());
}

// Zeroed memory that starts on a cache line, and lasts until the program ends.
std::span<std::byte> allocate(Index bytes) {
  return {new (std::align_val_t{kCacheLine}) std::byte[bytes](), static_cast<std::size_t>(bytes)};
}

std::byte* workspace(Index bytes) {
  alignas(kCacheLine) static std::byte memory[64 << 20];
  if (bytes > std::ssize(memory)) throw std::length_error("the workspace is too small");
  return memory;
}

// Under qemu the system reports the host's caches, on which a count must not depend. These are the caches of Neoverse
// N1 and V1, and those that Linux reports on POWER9 and POWER10.
Caches caches_of(const std::string& isa) {
  const std::map<std::string, Caches> caches = {{"neon_dotprod", {64 << 10, 1 << 20}},
                                                {"neon_bf16", {64 << 10, 1 << 20}},
                                                {"vsx", {32 << 10, 512 << 10}},
                                                {"vsx_mma", {32 << 10, 1 << 20}}};
  return caches.at(isa);
}

Context context_for(const std::string& name) {
  const auto isas = built_isas();
  const auto isa = std::ranges::find(isas, name, &Isa::name);
  if (isa == isas.end()) throw std::invalid_argument("this build has no ISA " + name);
  const auto in_turn = [](Index count, FunctionRef<void(Index)> work) {
    for (Index i = 0; i < count; ++i) work(i);
  };
  return {.isa = *isa,
          .tuning = &tuning_for(host_model()),
          .caches = caches_of(name),
          .threads = 1,
          .parallel_for = in_turn,
          .workspace = workspace};
}

std::span<std::byte> pack_bfloat16(const Context& context, const Command& command) {
  auto weight = command.read<std::uint16_t>("weight.bf16");
  const WeightShape shape = {kDtype, kN, kK};
  const auto memory = allocate(packed::size_bytes(context, shape));
  packed::pack(context, shape, {bytes_in(weight), kK, 1}, memory.data());
  return memory;
}

std::span<std::byte> pack_arrays(const Context& context, const Command& command) {
  auto codes = command.read<std::int8_t>("codes.i8");
  auto scales = command.read<std::uint16_t>("scales.bf16");
  const quantized::Scheme scheme = {.n = kN,
                                    .k = kK,
                                    .type_index = command.name == "w8a8" ? quantized::kInt8 : quantized::kInt4,
                                    .group_size = kN * kK / std::ssize(scales),
                                    .inputs = quantized::Inputs::kInt8,
                                    .scale_dtype = kDtype};
  const auto memory = allocate(quantized::size_bytes(context, "count", scheme));
  quantized::pack_arrays(context, scheme, {bytes_in(codes), bytes_in(scales)}, memory.data());
  return memory;
}

std::span<std::byte> pack_blocks(const Context& context, const Command& command) {
  auto blocks = command.read<std::uint8_t>("blocks.u8");
  const quantized::Scheme scheme = {.n = kN,
                                    .k = kK,
                                    .type_index = quantized::find_type("count", command.name),
                                    .inputs = quantized::Inputs::kGrouped};
  const auto memory = allocate(quantized::size_bytes(context, "count", scheme));
  quantized::pack_blocks(context, scheme, bytes_in(blocks), nullptr, memory.data());
  return memory;
}

Bfloat16s run_linear(const Context& context, const Command& command) {
  const auto pack = command.name == "bf16" ? pack_bfloat16 : command.name.starts_with('w') ? pack_arrays : pack_blocks;
  const auto memory = pack(context, command);
  const auto weight = open_weight(context, "linear", memory, kDtype);
  auto x = command.read<std::uint16_t>("x.bf16");
  Bfloat16s out(command.m * kN);
  const LinearLayer layer = {weight->shape(), {weight.get()}};
  count([&] { linear(context, layer, command.m, {.x = {bytes_in(x), kK}, .out = {bytes_in(out), kN}}); });
  return out;
}

KvCache fill_cache(const Context& context, const Command& command) {
  constexpr Index kBlocks = kKeys / kBlockTokens;
  constexpr Index kHeadStride = 2 * kBlockTokens * kHeadSize;
  const auto memory = allocate(kBlocks * kKvHeads * kHeadStride * element_bytes(kDtype));
  const KvCache cache = {.dtype = kDtype,
                         .blocks = kBlocks,
                         .heads = kKvHeads,
                         .shape = {kBlockTokens, kHeadSize},
                         .memory = {memory.data(), kKvHeads * kHeadStride, kHeadStride}};
  auto keys = command.read<std::uint16_t>("keys.bf16");
  auto values = command.read<std::uint16_t>("values.bf16");
  std::vector<Index> slots(kKeys);
  std::iota(slots.begin(), slots.end(), 0);
  write_kv_cache(context, cache, {bytes_in(keys), kKvHeads * kHeadSize, kHeadSize},
                 {bytes_in(values), kKvHeads * kHeadSize, kHeadSize}, slots);
  return cache;
}

Bfloat16s run_attention(const Context& context, const Command& command) {
  const AttentionLayer layer = {.dtype = kDtype,
                                .heads = kHeads,
                                .kv_heads = kKvHeads,
                                .head_size = kHeadSize,
                                .cache = fill_cache(context, command),
                                .scoring = {.scale = 1 / std::sqrt(float{kHeadSize})},
                                .causal = true};
  auto queries = command.read<std::uint16_t>("queries.bf16");
  Bfloat16s out(queries.size());
  std::vector<std::int32_t> blocks(layer.cache->blocks);
  std::iota(blocks.begin(), blocks.end(), 0);
  const std::int32_t starts[] = {0, static_cast<std::int32_t>(command.m)};
  const std::int32_t lengths[] = {kKeys};
  const PagedBatch batch = {.tokens = command.m,
                            .query = {bytes_in(queries), kHeads * kHeadSize, kHeadSize},
                            .out = bytes_in(out),
                            .query_start_loc = starts,
                            .seq_lens = lengths,
                            .block_table = {blocks.data(), std::ssize(blocks)},
                            .table_width = std::ssize(blocks)};
  count([&] { paged_attention(context, layer, batch); });
  return out;
}

void run(const Command& command) {
  if (command.lists_variants) {
    std::cout << command.isa << '\n';
    return;
  }
  const Context context = context_for(command.isa);
  const auto run_case = command.name == "attention" ? run_attention : run_linear;
  command.write_result(widen(run_case(context, command)));
}

}  // namespace
}  // namespace instructions

int main(int argc, char** argv) {
  try {
    instructions::run({argc, argv});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
