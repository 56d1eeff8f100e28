// Memory on transparent huge pages, where the system has them. It starts as zeros, takes no physical memory until it is
// touched, and goes straight back to the system when it is freed.
#pragma once

#include <memory>

#include "contract/types.h"

namespace cpu_ops {

// The size of a huge page: 2 MiB on most systems, but 16 MiB on Power with a hashed page table, and 32 MiB on ARM with
// pages of 16 KiB.
Index huge_page_bytes();

struct Unmap {
  Index bytes = 0;
  void operator()(void* data) const;
};

using Pages = std::unique_ptr<std::byte, Unmap>;

// The size is rounded up to whole huge pages.
Pages map_huge_pages(Index bytes);

// The size is rounded up only to small pages, and the next request continues in the same huge page. So many weights can
// be mapped without wasting up to a huge page on each.
Pages map_shared_huge_pages(Index bytes);

// Turns huge pages off again, for memory that starts on a page and has not been touched.
void keep_pages_small(std::byte* data, Index bytes);

}  // namespace cpu_ops
