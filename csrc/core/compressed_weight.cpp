#include "core/compressed_weight.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/layout_id.h"
#include "core/tasks.h"

namespace cpu_ops {
namespace {

constexpr std::string_view kMagic = "cpu-opsC";
constexpr Index kElementsPerWorker = 1 << 15;
constexpr Index kDeepest = (Index{1} << 24) / kPanel;  // A miss has 24 bits for its place.

// Room for misses comes in steps of one for so many elements. A trained weight stays inside the first step, so layers
// of one shape have one size, and share compiled code.
constexpr Index kElementsPerMiss = 512;

// It is followed by the panels, first_miss, and the misses.
struct Header {
  LayoutId id;
  Index columns;
  Index depth;
  Index room;
  HighBytes table;
};
constexpr Index kHeaderBytes = round_up(sizeof(Header), kCacheLine);

struct Sizes {
  Sizes(const WeightShape& shape, Index room)
      : panels(ceil_div(shape.columns, kPanel)),
        panel_bytes(ceil_div(shape.depth, kUnitDepth) * kUnitBytes),
        lists_at(kHeaderBytes + panels * panel_bytes),
        total(round_up(lists_at + (panels + 1 + room) * 4, kCacheLine)) {}

  Index panels;
  Index panel_bytes;
  Index lists_at;
  Index total;
};

}  // namespace

void CompressedWeight::expand(const Context& context, Interval some_panels, Interval depth, Rows<std::byte> to,
                              const Prefetch& next) const {
  const Rows<const std::byte> from = {memory_of(some_panels, depth).data, panels.stride};
  const Index units = ceil_div(depth.size(), kUnitDepth);
  context.isa->compressed.expand({table, from, {to.data, to.stride * 2}, some_panels.size(), units, next});

  // The lists are not checked when a weight is opened, so nothing here relies on them for its bounds.
  const Index begin = depth.begin * kPanel;
  for (Index p = some_panels.begin; p < some_panels.end; ++p, to.data += to.stride * 2) {
    const std::uint32_t* const end = misses.data() + min(first_miss[p + 1], std::ssize(misses));
    const std::uint32_t* miss = misses.data() + min(first_miss[p], end - misses.data());
    for (miss = std::lower_bound(miss, end, begin << 8); miss < end; ++miss) {
      const Index at = (*miss >> 8) - begin;
      if (at < 0 || at >= units * kUnitElements) break;
      to.data[2 * at + 1] = static_cast<std::byte>(*miss);
    }
  }
}

Compressor::Compressor(const Context& context, const PackedWeight& weight)
    : context_(context), weight_(weight), panels_(ceil_div(weight.shape.columns, kPanel)), first_miss_(panels_ + 1) {
  // An odd step visits every column of the panels. The sample finds values as rare as the table's last.
  const Index elements = panels_ * weight.panels.stride;
  const auto* const all = reinterpret_cast<const std::uint16_t*>(weight.panels.data);
  std::array<Index, 256> counts = {};
  for (Index i = 0, step = elements >> 18 | 1; i < elements; i += step) ++counts[all[i] >> 8];
  index_of_.fill(kTableSize);
  for (std::uint8_t i = 0; i < kTableSize; ++i) {
    table_[i] = static_cast<std::uint8_t>(std::ranges::max_element(counts) - counts.begin());
    counts[table_[i]] = -1;
    index_of_[table_[i]] = i;
  }

  run_ranged(context, panels_, workers_for(context, elements, kElementsPerWorker), [&](Index p, Index) {
    first_miss_[p + 1] = std::ranges::count(panel(p), kTableSize, [&](std::uint16_t x) { return index_of_[x >> 8]; });
  });
  std::partial_sum(first_miss_.begin(), first_miss_.end(), first_miss_.begin());
  room_ = round_up(first_miss_.back() + 1, elements / kElementsPerMiss + 1);
}

std::span<const std::uint16_t> Compressor::panel(Index p) const {
  const auto* const first = reinterpret_cast<const std::uint16_t*>(weight_.panels.data) + p * weight_.panels.stride;
  return {first, first + weight_.panels.stride};
}

std::optional<Index> Compressor::bytes() const {
  const Index total = Sizes(weight_.shape, room_).total;
  const bool fits = weight_.shape.depth < kDeepest && room_ <= UINT32_MAX;
  return fits && total * 100 <= packed_bytes(context_, weight_.shape) * 78 ? std::optional(total) : std::nullopt;
}

void Compressor::write_panel(Index p, std::byte* units, std::uint32_t* misses) const {
  constexpr Index kRun = 8;  // Half of a line, which is what an interleave takes.
  const Index width = context_.isa->compressed.vector_bytes;
  const std::span elements = panel(p);
  const auto index_of = index_of_;
  for (Index at = 0; at < std::ssize(elements); at += kRun) {
    const Index vector = at % kUnitElements >> std::countr_zero(static_cast<unsigned>(width));
    const Index lane = (2 * at & (width - 1)) + (at & width / 2 ? kRun : 0);
    std::uint64_t low = 0;
    std::uint64_t indices = 0;
    for (Index i = 0; i < kRun; ++i) {
      const std::uint64_t x = elements[at + i];
      const std::uint64_t index = index_of[x >> 8];
      if (index == kTableSize) *misses++ = static_cast<std::uint32_t>((at + i) << 8 | x >> 8);
      low |= (x & 0xff) << 8 * i;
      indices |= index % kTableSize << 8 * i;
    }
    auto* const unit = reinterpret_cast<std::uint64_t*>(units + at / kUnitElements * kUnitBytes);
    unit[(vector * width + lane) / kRun] = low;
    unit[(kUnitElements + vector / 2 * width + lane) / kRun] |= indices << vector % 2 * 4;
  }
}

void Compressor::write(std::byte* out) const {
  const Header header = {LayoutId(kMagic, context_), weight_.shape.columns, weight_.shape.depth, room_, table_};
  std::memcpy(out, &header, sizeof header);
  const Sizes sizes(weight_.shape, room_);
  auto* const lists = reinterpret_cast<std::uint32_t*>(out + sizes.lists_at);
  std::ranges::copy(first_miss_, lists);
  run_ranged(context_, panels_, workers_for(context_, panels_ * weight_.panels.stride, kElementsPerWorker),
             [&](Index p, Index) {
               write_panel(p, out + kHeaderBytes + p * sizes.panel_bytes, lists + panels_ + 1 + first_miss_[p]);
             });
}

std::optional<CompressedWeight> open_compressed(const Context& context, const char* op,
                                                std::span<const std::byte> bytes) {
  const std::optional found = read_header<Header>(bytes, kMagic);
  if (!found) return std::nullopt;
  const Header& header = *found;
  const auto fits = [](Index size, Index limit) { return size >= 0 && size < limit; };
  if (!fits(header.columns, 1 << 30) || !fits(header.depth, kDeepest) || !fits(header.room, Index{1} << 32)) {
    refuse(op, "weight has a size that is out of range");
  }
  const WeightShape shape = {Dtype::kBFloat16, header.columns, header.depth};
  const Sizes sizes(shape, header.room);
  header.id.check(context, op, std::ssize(bytes), sizes.total);
  const auto* const lists = reinterpret_cast<const std::uint32_t*>(bytes.data() + sizes.lists_at);
  return CompressedWeight{shape,
                          reinterpret_cast<const std::uint8_t*>(bytes.data() + offsetof(Header, table)),
                          {bytes.data() + kHeaderBytes, sizes.panel_bytes},
                          lists,
                          {lists + sizes.panels + 1, static_cast<std::size_t>(header.room)}};
}

void unpack_rows(const Context& context, const CompressedWeight& weight, std::span<const Index> rows, std::byte* out) {
  check_rows(weight.shape, rows);
  const Index depth = weight.shape.depth;
  const Index panel_bytes = ceil_div(depth, kUnitDepth) * kUnitElements * 2;
  const Index workers = workers_for(context, std::ssize(rows) * depth, kElementsPerWorker);
  std::byte* const scratch = context.workspace(workers * panel_bytes);
  run_ranged(context, ceil_div(std::ssize(rows), kPanel), workers, [&](Index task, Index worker) {
    std::byte* const panel = scratch + worker * panel_bytes;
    for (Index i = task * kPanel, held = -1; i < min((task + 1) * kPanel, std::ssize(rows)); ++i) {
      const Index p = rows[i] / kPanel;
      if (std::exchange(held, p) != p) weight.expand(context, {p, p + 1}, {0, depth}, {panel, 0}, {});
      context.kernels(Dtype::kBFloat16).linear.unpack(panel, rows[i] % kPanel, depth, out + i * depth * 2);
    }
  });
}

}  // namespace cpu_ops
