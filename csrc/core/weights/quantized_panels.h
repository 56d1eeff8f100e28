// What the files of the quantised format share: a weight's layout, and moving codes into and out of its panels.
#pragma once

#include <array>

#include "core/parallel/tasks.h"
#include "core/weights/header.h"
#include "core/weights/quantized.h"

namespace cpu_ops::quantized {

inline constexpr std::string_view kMagic = "cpu-opsQ";

struct Header {
  LayoutId id;
  Scheme scheme;
};

// The kernels that multiply a weight, and how they read it.
struct Method {
  const GemmKernels* kernels;
  Scales scales;
  Index span;
};

Method method_for(const Context& context, const Scheme& scheme, Dtype dtype);
Layout layout_of(const Context& context, const Scheme& scheme);

// One chunk of one column, by plane and quad, with the bits of one code at the low end of each byte.
using ChunkCodes = std::array<std::array<std::uint32_t, kChunk / 4>, 2>;
using BlockChunks = std::array<ChunkCodes, kBlock / kChunk>;

inline constexpr std::uint32_t kEachByte = 0x01010101;

// Moves each of the four lowest bits to a byte of its own.
inline std::uint32_t bits_to_bytes(std::uint32_t bits) { return (bits & 15) * 0x00204081 & kEachByte; }

inline std::uint32_t load_word(const std::byte* from) {
  std::uint32_t word = 0;
  std::memcpy(&word, from, sizeof word);
  return word;
}

inline void add_to_word(std::byte* at, std::uint32_t bits) {
  bits |= load_word(at);
  std::memcpy(at, &bits, sizeof bits);
}

// Adds codes to a block of `type`, whose codes must have started as zeros.
void write_codes(const Type& type, BlockChunks& codes, std::byte* block);

// The panels of a weight, in the order of codes that the ISA wants.
class Panels {
 public:
  Panels(const Context& context, const Scheme& scheme);

  // Where the panel that holds row `n` of the weight starts, in the packed bytes.
  [[nodiscard]] Index at(Index n) const { return kHeaderBytes<Header> + n / kPanel * layout.panel_bytes; }

  // `chunk` must have started as zeros.
  void put(std::byte* chunk, Index column, const ChunkCodes& codes) const;
  [[nodiscard]] ChunkCodes get(const std::byte* chunk, Index column) const;

  // Calls visit(rows) for each panel, in parallel, with the rows of the weight that it holds.
  template <class Visit>
  void for_each(const Visit& visit) const {
    const Index workers = workers_for(context_, scheme_.n * scheme_.k, kPackedElementsPerWorker);
    run_ranged(context_, ceil_div(scheme_.n, kPanel), workers,
               [&](Index panel, Index) { visit(Interval{panel * kPanel, min(scheme_.n, (panel + 1) * kPanel)}); });
  }

  void write_header(std::byte* out) const;

  const Layout layout;

 private:
  // Where a quad is in its chunk, relative to the first of four columns.
  struct QuadPlace {
    int at;
    int shift;
  };

  const Context& context_;
  const Scheme& scheme_;
  int bits_[2];
  std::uint32_t sign_bits_ = 0;
  QuadPlace places_[4][2][kChunk / 4] = {};  // By column, plane and quad.
};

// out[i] = weight[rows[i]], for a type that has blocks.
void dequantize_rows(const Context& context, const Scheme& scheme, const std::byte* packed, std::span<const Index> rows,
                     Dtype dtype, std::byte* out);

}  // namespace cpu_ops::quantized
