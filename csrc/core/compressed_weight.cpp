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
constexpr Index kDeepest = (Index{1} << 24) / (kBandPanels * kPanel);  // A miss has 24 bits for its place.

// Room for misses comes in steps of one for so many elements. A trained weight stays inside the first step, so layers
// of one shape have one size, and share compiled code.
constexpr Index kElementsPerMiss = 512;

// It is followed by the bands, first_miss, and the misses.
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
      : bands(ceil_div(shape.columns, kBandPanels * kPanel)),
        band_bytes(ceil_div(shape.depth, kUnitDepth) * kBandPanels * kUnitBytes),
        lists_at(kHeaderBytes + bands * band_bytes),
        total(round_up(lists_at + (bands + 1 + room) * 4, kCacheLine)) {}

  Index bands;
  Index band_bytes;
  Index lists_at;
  Index total;
};

}  // namespace

Prefetch CompressedWeight::memory_of(Index panel, Interval depth) const {
  constexpr Index kBytes = kBandPanels * kUnitBytes;
  return {bands.data + panel / kBandPanels * bands.stride + depth.begin / kUnitDepth * kBytes,
          ceil_div(depth.size(), kUnitDepth) * kBytes};
}

// The lists are not checked when a weight is opened, so nothing here relies on them for its bounds.
CompressedSlice CompressedWeight::slice(Index panel, Index depth) const {
  constexpr Index kMissesPerLine = kCacheLine / sizeof(Miss);
  const Index band = panel / kBandPanels;
  const Miss* const end = misses.data() + min(first_miss[band + 1], std::ssize(misses));
  const Miss* const first = misses.data() + min(first_miss[band], end - misses.data());
  __builtin_prefetch(end + kMissesPerLine);  // The next band's, which would stall its first unit.
  return {table,
          bands.data + band * bands.stride,
          panel % kBandPanels,
          depth / kUnitDepth,
          std::lower_bound(first, end, depth * kBandPanels * kPanel << 8),
          end};
}

Compressor::Compressor(const Context& context, const PackedWeight& weight)
    : context_(context),
      weight_(weight),
      panels_(ceil_div(weight.shape.columns, kPanel)),
      bands_(ceil_div(panels_, kBandPanels)),
      first_miss_(bands_ + 1) {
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

  run_ranged(context, bands_, workers_for(context, elements, kElementsPerWorker), [&](Index band, Index) {
    first_miss_[band + 1] = std::ranges::count(panels(band * kBandPanels, kBandPanels), kTableSize,
                                               [&](std::uint16_t x) { return index_of_[x >> 8]; });
  });
  std::partial_sum(first_miss_.begin(), first_miss_.end(), first_miss_.begin());
  room_ = round_up(first_miss_.back() + 1, elements / kElementsPerMiss + 1);
}

std::span<const std::uint16_t> Compressor::panels(Index first, Index count) const {
  const auto* const all = reinterpret_cast<const std::uint16_t*>(weight_.panels.data);
  return {all + first * weight_.panels.stride, all + min(first + count, panels_) * weight_.panels.stride};
}

std::optional<Index> Compressor::bytes() const {
  const Index total = Sizes(weight_.shape, room_).total;
  const bool fits = weight_.shape.depth < kDeepest && room_ <= UINT32_MAX;
  return fits && total * 100 <= packed_bytes(context_, weight_.shape) * 78 ? std::optional(total) : std::nullopt;
}

// Returns the end of its misses.
Miss* Compressor::write_panel(Index p, std::byte* band, Miss* misses) const {
  constexpr Index kRun = 8;  // Half of a line, which is what an interleave takes.
  const Index width = context_.isa->compressed.vector_bytes;
  const std::span elements = panels(p, 1);
  const auto index_of = index_of_;
  for (Index at = 0; at < std::ssize(elements); at += kRun) {
    const Index unit = at / kUnitElements * kBandPanels + p % kBandPanels;
    const Index vector = at % kUnitElements >> std::countr_zero(static_cast<unsigned>(width));
    const Index lane = (2 * at & (width - 1)) + (at & width / 2 ? kRun : 0);
    std::uint64_t low = 0;
    std::uint64_t indices = 0;
    for (Index i = 0; i < kRun; ++i) {
      const std::uint64_t x = elements[at + i];
      const std::uint64_t index = index_of[x >> 8];
      if (index == kTableSize) [[unlikely]]
        *misses++ = static_cast<Miss>((unit * kUnitElements + at % kUnitElements + i) << 8 | x >> 8);
      low |= (x & 0xff) << 8 * i;
      indices |= index % kTableSize << 8 * i;
    }
    auto* const words = reinterpret_cast<std::uint64_t*>(band + unit * kUnitBytes);
    words[(vector * width + lane) / kRun] = low;
    words[(kUnitElements + vector / 2 * width + lane) / kRun] |= indices << vector % 2 * 4;
  }
  return misses;
}

void Compressor::write(std::byte* out) const {
  const Header header = {LayoutId(kMagic, context_), weight_.shape.columns, weight_.shape.depth, room_, table_};
  std::memcpy(out, &header, sizeof header);
  const Sizes sizes(weight_.shape, room_);
  auto* const lists = reinterpret_cast<std::uint32_t*>(out + sizes.lists_at);
  std::ranges::copy(first_miss_, lists);
  const Index workers = workers_for(context_, panels_ * weight_.panels.stride, kElementsPerWorker);
  run_ranged(context_, bands_, workers, [&](Index band, Index) {
    Miss* const first = lists + bands_ + 1 + first_miss_[band];
    Miss* end = first;
    for (Index p = band * kBandPanels; p < min((band + 1) * kBandPanels, panels_); ++p) {
      end = write_panel(p, out + kHeaderBytes + band * sizes.band_bytes, end);
    }
    std::sort(first, end);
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
                          {bytes.data() + kHeaderBytes, sizes.band_bytes},
                          lists,
                          {lists + sizes.bands + 1, static_cast<std::size_t>(header.room)}};
}

void unpack_rows(const Context& context, const CompressedWeight& weight, std::span<const Index> rows, std::byte* out) {
  check_rows(weight.shape, rows);
  const Index depth = weight.shape.depth;
  const Index units = ceil_div(depth, kUnitDepth);
  const Index panel_bytes = units * kUnitElements * 2;
  const Index workers = workers_for(context, std::ssize(rows) * depth, kElementsPerWorker);
  std::byte* const scratch = context.workspace(workers * panel_bytes);
  run_ranged(context, ceil_div(std::ssize(rows), kPanel), workers, [&](Index task, Index worker) {
    std::byte* const panel = scratch + worker * panel_bytes;
    for (Index i = task * kPanel, held = -1; i < min((task + 1) * kPanel, std::ssize(rows)); ++i) {
      const Index p = rows[i] / kPanel;
      if (std::exchange(held, p) != p) context.isa->compressed.expand(weight.slice(p, 0), units, panel);
      context.kernels(Dtype::kBFloat16).linear.unpack(panel, rows[i] % kPanel, depth, out + i * depth * 2);
    }
  });
}

}  // namespace cpu_ops
