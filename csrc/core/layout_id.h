// What every packed weight starts with: which kind it is, and for which ISA.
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

  // Refuses, in the name of `op`, a weight of another ISA, or one that is not whole.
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

// Nothing if the bytes are not a weight of this kind. A Header starts with its `id`, and fills whole cache lines.
template <class Header>
std::optional<Header> read_header(std::span<const std::byte> bytes, std::string_view magic) {
  Header header = {};
  if (std::ssize(bytes) < round_up(sizeof header, kCacheLine)) return std::nullopt;
  std::memcpy(&header, bytes.data(), sizeof header);
  return header.id.is(magic) ? std::optional(header) : std::nullopt;
}

}  // namespace cpu_ops
