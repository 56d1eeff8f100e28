// Decompressing units into ordinary bfloat16 panels. contract/formats/compressed.h describes the format.
#pragma once

#include "contract/formats/compressed.h"
#include "kernels/simd/vector.h"

namespace cpu_ops::compressed {
namespace {

// Decompresses kPanels neighbouring panels of a band, one unit of each at a time.
template <class V, int kPanels>
class Decompressor {
 public:
  // It starts `panel` panels after the cursor's first.
  CPU_OPS_INLINE Decompressor(const Cursor& cursor, Index panel)
      : table_(V::load_subvectors(cursor.table, 0)),
        first_panel_(cursor.first_panel + panel),
        from_(cursor.band + (cursor.first_unit * kBandPanels + first_panel_) * kUnitBytes),
        unit_(cursor.first_unit),
        outlier_(cursor.outliers),
        outliers_end_(cursor.outliers_end) {}

  // Writes the next unit of each panel to `to`, whose stride is from one panel to the next.
  CPU_OPS_INLINE void step(Rows<BFloat16> to) {
    CPU_OPS_UNROLL
    for (int p = 0; p < kPanels; ++p) decompress_unit(from_ + p * kUnitBytes, to.data + p * to.stride);
    if (unit_ >= next_outlier_unit_) [[unlikely]]
      patch_outliers(to);
    from_ += kBandPanels * kUnitBytes;
    ++unit_;
  }

 private:
  using Bits = typename V::Bits;
  static constexpr int kVectorBytes = sizeof(Bits);

  // A vector of index bytes serves two vectors of low bytes: the first with its low nibbles, the second with its high.
  CPU_OPS_INLINE void decompress_unit(const std::byte* in, BFloat16* out) const {
    CPU_OPS_UNROLL
    for (int i = 0; i < kUnitElements / 2; i += kVectorBytes) {
      const auto indices = read<Bits>(in + kUnitElements + i);
      CPU_OPS_UNROLL
      for (int nibble = 0; nibble < 2; ++nibble) {
        const int at = 2 * i + nibble * kVectorBytes;
        const Bits high = V::look_up(table_, indices >> 4 * nibble & 0x0f0f0f0f);
        const auto low = read<Bits>(in + at);
        write(out + at, zip<1, false>(low, high));
        write(out + at + kVectorBytes / 2, zip<1, true>(low, high));
      }
    }
  }

  // Overwrites the high byte of each outlier in the units just written, and finds the next unit that has one. The list
  // is not validated when a weight is opened, so this must stay inside those units whatever the list holds.
  CPU_OPS_INLINE void patch_outliers(Rows<BFloat16> to) {
    for (; outlier_ < outliers_end_; ++outlier_) {
      const Index element = *outlier_ >> 8;
      next_outlier_unit_ = element / (kBandPanels * kUnitElements);
      if (next_outlier_unit_ > unit_) return;
      if (const Index p = element / kUnitElements % kBandPanels - first_panel_; p >= 0 && p < kPanels) {
        as_writable_bytes(to.data + p * to.stride + element % kUnitElements)[1] = static_cast<std::byte>(*outlier_);
      }
    }
    next_outlier_unit_ = INT64_MAX;
  }

  Bits table_;
  Index first_panel_;  // Within the band.
  const std::byte* from_;
  Index unit_;                   // The position along K, in units.
  Index next_outlier_unit_ = 0;  // It starts at 0, so that the first step looks at the list.
  const Outlier* outlier_;
  const Outlier* outliers_end_;
};

template <class V>
void decompress(const Cursor& cursor, Index units, std::byte* panel) {
  Decompressor<V, 1> decompressor(cursor, 0);
  for (Index unit = 0; unit < units; ++unit) decompressor.step({as<BFloat16>(panel) + unit * kUnitElements, 0});
}

}  // namespace
}  // namespace cpu_ops::compressed
