#include "core/weights/compressed.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "core/parallel/tasks.h"
#include "core/weights/header.h"
#include "core/weights/packed.h"

namespace cpu_ops::compressed {
namespace {

constexpr std::string_view kMagic = "cpu-opsC";
constexpr Index kKLimit = (Index{1} << 24) / (kBandPanels * kPanel);  // An outlier has 24 bits for its index.
constexpr Index kMaxPercentOfPacked = 78;

// The list of outliers grows in steps of one entry for this many elements. Trained weights stay within the first step,
// so all layers of one shape get the same size, and torch.compile reuses its code for them.
constexpr Index kElementsPerOutlier = 512;

// The bytes of a weight:
//
//   | Header | bands | uint32 first_outlier[bands + 1] | Outlier outliers[outlier_capacity] |
struct Header {
  LayoutId id;
  Index n;
  Index k;
  Index outlier_capacity;
  HighBytes table;
};

struct Sizes {
  Sizes(const WeightShape& shape, Index outlier_capacity)
      : bands(ceil_div(shape.panels(), kBandPanels)),
        band_bytes(ceil_div(shape.k, kUnitK) * kBandPanels * kUnitBytes),
        lists_at(kHeaderBytes<Header> + bands * band_bytes),
        total(round_up(lists_at + (bands + 1 + outlier_capacity) * 4, kCacheLine)) {}

  Index bands;
  Index band_bytes;
  Index lists_at;  // The offset of first_outlier.
  Index total;
};

class CompressedWeight final : public Weight {
 public:
  CompressedWeight(const Context& context, const WeightShape& shape, const std::byte* bytes, const Sizes& sizes,
                   Index outlier_capacity)
      : Weight(context, shape),
        kernels_(*context.isa->formats.compressed),
        table_(reinterpret_cast<const std::uint8_t*>(bytes + offsetof(Header, table))),
        bands_{bytes + kHeaderBytes<Header>, sizes.band_bytes},
        first_outlier_(reinterpret_cast<const std::uint32_t*>(bytes + sizes.lists_at)),
        outliers_(first_outlier_ + sizes.bands + 1, outlier_capacity) {}

  [[nodiscard]] const char* format_name() const override { return "compressed"; }

  [[nodiscard]] WeightTraits traits(const Context& context, Index m) const override {
    WeightTraits traits = Weight::traits(context, m);
    traits.band_panels = kBandPanels;
    return traits;
  }

  void choose_slices(const Context& context, Index /*m*/, Blocking& blocking) const override {
    blocking.slice_k = packed::slice_k(context, shape_.dtype, blocking.slice_panels);
  }

  [[nodiscard]] Index scratch_bytes(const Blocking& blocking) const override { return scratch_panels_bytes(blocking); }

  // The panels of a band are interleaved, so this covers all of them.
  [[nodiscard]] Prefetch memory_of(const Slice& slice) const override {
    constexpr Index kBandUnitBytes = kBandPanels * kUnitBytes;
    return {bands_.data + slice.panels.begin / kBandPanels * bands_.stride + slice.k.begin / kUnitK * kBandUnitBytes,
            ceil_div(slice.k.size(), kUnitK) * kBandUnitBytes};
  }

  void multiply(const TaskState& task, const Slice& slice, Gemm gemm) const override {
    const Rows<std::byte> panels = scratch_panels(task);
    gemm.b = {panels.data, panels.stride};
    kernels_.multiply(gemm, cursor_at(slice.panels.begin, slice.k.begin), panels.data);
  }

  void unpack_rows(const Context& context, std::span<const Index> rows, std::byte* out) const override {
    const Index units = ceil_div(shape_.k, kUnitK);
    packed::unpack_rows(context, shape_, rows, out, units * kUnitElements * bytes_,
                        [&](Index panel, std::byte* scratch) {
                          kernels_.decompress(cursor_at(panel, 0), units, scratch);
                          return scratch;
                        });
  }

 private:
  // `k` is a multiple of kUnitK. Checking first_outlier whenever a weight is opened would take too long, so its entries
  // are clamped here: a damaged list gives wrong numbers, but no access outside the weight.
  [[nodiscard]] Cursor cursor_at(Index panel, Index k) const {
    constexpr Index kOutliersPerLine = kCacheLine / sizeof(Outlier);
    const Index band = panel / kBandPanels;
    const Outlier* const end = outliers_.data() + min(first_outlier_[band + 1], std::ssize(outliers_));
    const Outlier* const first = outliers_.data() + min(first_outlier_[band], end - outliers_.data());
    __builtin_prefetch(end + kOutliersPerLine);  // The next band's outliers, for which its first unit would wait.
    return {.table = table_,
            .band = bands_.data + band * bands_.stride,
            .first_panel = panel % kBandPanels,
            .first_unit = k / kUnitK,
            .outliers = std::lower_bound(first, end, k * kBandPanels * kPanel << 8),
            .outliers_end = end};
  }

  const Kernels& kernels_;
  const std::uint8_t* table_;
  Rows<const std::byte> bands_;
  const std::uint32_t* first_outlier_;
  std::span<const Outlier> outliers_;
};

}  // namespace

std::unique_ptr<Weight> open(const Context& context, const char* op, std::span<const std::byte> bytes,
                             Dtype /*dtype*/) {
  const std::optional header = read_header<Header>(bytes, kMagic);
  if (!header) return nullptr;
  if (!is_below(header->n, 1 << 30) || !is_below(header->k, kKLimit) ||
      !is_below(header->outlier_capacity, Index{1} << 32)) {
    refuse(op, "weight has a size that is out of range");
  }
  const WeightShape shape = {Dtype::kBFloat16, header->n, header->k};
  const Sizes sizes(shape, header->outlier_capacity);
  header->id.check(context, op, std::ssize(bytes), sizes.total);
  return std::make_unique<CompressedWeight>(context, shape, bytes.data(), sizes, header->outlier_capacity);
}

Compressor::Compressor(const Context& context, const WeightShape& shape, const Matrix& weight, std::byte* scratch)
    : context_(context),
      shape_(shape),
      panels_{reinterpret_cast<const std::uint16_t*>(scratch), packed::panel_stride(context, shape)},
      bands_(ceil_div(shape.panels(), kBandPanels)),
      workers_(workers_for(context, shape.panels() * panels_.stride, kPackedElementsPerWorker)),
      first_outlier_(bands_ + 1) {
  packed::pack_panels(context, shape, weight, scratch);
  choose_table();
  count_outliers();
}

// Takes the most frequent high bytes in a sample of about 2^18 elements, which is enough to rank the rarest of them.
void Compressor::choose_table() {
  const std::span all = elements_of(0, shape_.panels());
  const Index step = std::ssize(all) >> 18 | 1;  // Odd, so that the sample covers every column of the panels.
  std::array<Index, 256> counts = {};
  for (Index i = 0; i < std::ssize(all); i += step) ++counts[all[i] >> 8];
  index_of_.fill(kTableSize);
  for (std::uint8_t i = 0; i < kTableSize; ++i) {
    table_[i] = static_cast<std::uint8_t>(std::ranges::max_element(counts) - counts.begin());
    counts[table_[i]] = -1;
    index_of_[table_[i]] = i;
  }
}

void Compressor::count_outliers() {
  run_ranged(context_, bands_, workers_, [&](Index band, Index) {
    first_outlier_[band + 1] = std::ranges::count(elements_of(band * kBandPanels, kBandPanels), kTableSize,
                                                  [&](std::uint16_t x) { return index_of_[x >> 8]; });
  });
  std::partial_sum(first_outlier_.begin(), first_outlier_.end(), first_outlier_.begin());
  outlier_capacity_ = round_up(first_outlier_.back() + 1, shape_.panels() * panels_.stride / kElementsPerOutlier + 1);
}

std::span<const std::uint16_t> Compressor::elements_of(Index first_panel, Index panels) const {
  const Index end_panel = min(first_panel + panels, shape_.panels());
  return {panels_.data + first_panel * panels_.stride, panels_.data + end_panel * panels_.stride};
}

std::optional<Index> Compressor::size_bytes() const {
  const Index total = Sizes(shape_, outlier_capacity_).total;
  const bool fits_format = shape_.k < kKLimit && outlier_capacity_ <= UINT32_MAX;
  const bool pays = total * 100 <= packed::size_bytes(context_, shape_) * kMaxPercentOfPacked;
  return fits_format && pays ? std::optional(total) : std::nullopt;
}

// Writes one panel's units into its band, and appends its outliers. Returns the new end of the outliers.
Outlier* Compressor::write_panel(Index panel, std::byte* band, Outlier* outliers) const {
  // The kernel's byte interleave takes 8 bytes from each 128-bit lane of a vector: the lower 8 for the first half of
  // the elements, and the upper 8 for the second half. So elements move in runs of 8, as one 64-bit word.
  constexpr Index kRun = 8;
  const Index width = context_.isa->formats.compressed->vector_bytes;
  const std::span elements = elements_of(panel, 1);
  const auto index_of = index_of_;  // A local copy, which the compiler knows that the stores below cannot change.
  for (Index at = 0; at < std::ssize(elements); at += kRun) {
    const Index unit = at / kUnitElements * kBandPanels + panel % kBandPanels;
    const Index vector = at % kUnitElements >> std::countr_zero(static_cast<unsigned>(width));
    const Index byte_in_vector = (2 * at & (width - 1)) + (at & width / 2 ? kRun : 0);
    std::uint64_t low_bytes = 0;
    std::uint64_t indices = 0;
    for (Index i = 0; i < kRun; ++i) {
      const std::uint64_t x = elements[at + i];
      const std::uint64_t index = index_of[x >> 8];
      if (index == kTableSize) [[unlikely]]
        *outliers++ = static_cast<Outlier>((unit * kUnitElements + at % kUnitElements + i) << 8 | x >> 8);
      low_bytes |= (x & 0xff) << 8 * i;
      indices |= index % kTableSize << 8 * i;
    }
    auto* const words = reinterpret_cast<std::uint64_t*>(band + unit * kUnitBytes);
    words[(vector * width + byte_in_vector) / kRun] = low_bytes;
    words[(kUnitElements + vector / 2 * width + byte_in_vector) / kRun] |= indices << vector % 2 * 4;
  }
  return outliers;
}

void Compressor::write(std::byte* out) const {
  const Header header = {LayoutId(kMagic, context_), shape_.n, shape_.k, outlier_capacity_, table_};
  std::memcpy(out, &header, sizeof header);
  const Sizes sizes(shape_, outlier_capacity_);
  auto* const lists = reinterpret_cast<std::uint32_t*>(out + sizes.lists_at);
  std::ranges::copy(first_outlier_, lists);
  run_ranged(context_, bands_, workers_, [&](Index band, Index) {
    Outlier* const first = lists + bands_ + 1 + first_outlier_[band];
    Outlier* end = first;
    for (Index panel = band * kBandPanels; panel < min((band + 1) * kBandPanels, shape_.panels()); ++panel) {
      end = write_panel(panel, out + kHeaderBytes<Header> + band * sizes.band_bytes, end);
    }
    std::sort(first, end);
  });
}

}  // namespace cpu_ops::compressed
