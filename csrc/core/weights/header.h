// The header of a packed weight. Its first bytes name its format, and the ISA that it was packed for.
#pragma once

#include <cstring>
#include <optional>
#include <span>
#include <string_view>

#include "core/context.h"
#include "core/error.h"

namespace cpu_ops {

class LayoutId {
 public:
  LayoutId() = default;

  LayoutId(std::string_view magic, const Context& context) {
    magic.copy(magic_, sizeof magic_);
    std::string_view(context.isa->name).copy(isa_, sizeof isa_ - 1);
  }

  [[nodiscard]] bool is(std::string_view magic) const { return std::string_view(magic_, sizeof magic_) == magic; }

  // Throws an error that names `op` if the weight was packed for another ISA, or has the wrong size.
  void check(const Context& context, const char* op, Index bytes, Index expected_bytes) const {
    const std::string_view isa(isa_, strnlen(isa_, sizeof isa_));
    if (isa.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != std::string_view::npos) {
      refuse(op, "weight has a damaged layout id; pack it again");
    }
    if (isa != context.isa->name) {
      refuse(op, "weight has the layout of ", isa, ", but the active ISA is ", context.isa->name, "; pack it again");
    }
    if (bytes != expected_bytes) refuse(op, "weight has ", bytes, " bytes, but its layout takes ", expected_bytes);
  }

 private:
  char magic_[8] = {};
  char isa_[32] = {};
};

// A format's Header is a struct that starts with a LayoutId `id`. It is padded, so that the data start on a cache line.
template <class Header>
inline constexpr Index kHeaderBytes = round_up(sizeof(Header), kCacheLine);

// Returns nothing if the bytes do not start with the format's `magic`.
template <class Header>
std::optional<Header> read_header(std::span<const std::byte> bytes, std::string_view magic) {
  Header header = {};
  if (std::ssize(bytes) < kHeaderBytes<Header>) return std::nullopt;
  std::memcpy(&header, bytes.data(), sizeof header);
  return header.id.is(magic) ? std::optional(header) : std::nullopt;
}

// Whether a size from a header or from the user is in [0, limit). Bounding sizes keeps their products from overflowing.
inline bool is_below(Index size, Index limit) { return size >= 0 && size < limit; }

// Refuses an embedding look-up that is out of range for a weight of `n` rows.
inline void check_rows(std::span<const Index> rows, Index n) {
  for (Index i = 0; i < std::ssize(rows); ++i) {
    if (!is_below(rows[i], n)) refuse("unpack", "rows[", i, "] is ", rows[i], ", but weight has ", n, " rows");
  }
}

// Packing and unpacking wake one more thread for this many elements.
inline constexpr Index kPackedElementsPerWorker = 1 << 15;

}  // namespace cpu_ops
