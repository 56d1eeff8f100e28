#include "torch/support/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <stdexcept>
#include <string>

#include "contract/index.h"

namespace cpu_ops {
namespace {

// More than any address space. Rounding a size beyond this up could overflow.
constexpr Index kTooManyBytes = Index{1} << 57;

[[noreturn]] void out_of_memory(Index bytes) {
  throw std::runtime_error("cpu_ops: there is not enough memory to allocate " + std::to_string(bytes) + " bytes");
}

}  // namespace

// With pages of 64 KiB, ARM's are 512 MiB, and every workspace would take a whole one. There we ask for runs of 2 MiB,
// which its TLB also holds in one entry.
Index huge_page_bytes() {
  static const Index bytes = [] {
    constexpr Index kUsual = Index{2} << 20;
    constexpr Index kLargest = Index{32} << 20;
    Index reported = 0;
    std::ifstream("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") >> reported;
    return reported > 0 && reported <= kLargest ? reported : kUsual;
  }();
  return bytes;
}

void Unmap::operator()(void* data) const {
  if (bytes > 0) munmap(data, bytes);
}

Pages map_huge_pages(Index bytes) {
  if (bytes >= kTooManyBytes) out_of_memory(bytes);
  const Index page = huge_page_bytes();
  bytes = round_up(max(bytes, 1), page);
  // mmap aligns only to small pages. So map one huge page more, and unmap what lies outside the aligned part.
  void* const area = mmap(nullptr, bytes + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (area == MAP_FAILED) out_of_memory(bytes);
  const auto lead = static_cast<Index>(-reinterpret_cast<std::uintptr_t>(area) % page);
  std::byte* const data = static_cast<std::byte*>(area) + lead;
  Unmap{lead}(area);
  Unmap{page - lead}(data + bytes);
#if defined(MADV_HUGEPAGE)
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return {data, {bytes}};
}

Pages map_shared_huge_pages(Index bytes) {
  constexpr Index kSlab = Index{256} << 20;
  thread_local Pages rest;  // What has not yet been given out of the latest slab.
  if (bytes >= kTooManyBytes) out_of_memory(bytes);
  bytes = round_up(bytes, sysconf(_SC_PAGESIZE));
  if (bytes > rest.get_deleter().bytes) rest = map_huge_pages(max(bytes, kSlab));
  const Index left = rest.get_deleter().bytes - bytes;
  std::byte* const data = rest.release();
  rest = {data + bytes, {left}};
  return {data, {bytes}};
}

void keep_pages_small([[maybe_unused]] std::byte* data, [[maybe_unused]] Index bytes) {
#if defined(MADV_NOHUGEPAGE)
  madvise(data, bytes, MADV_NOHUGEPAGE);
#endif
}

}  // namespace cpu_ops
