// Memory on huge pages, where the system has them. It is zero, costs nothing until it is touched, and goes
// straight back to the system when it is freed.
#pragma once

#include <memory>

#include "contract/types.h"

namespace cpu_ops {

struct Unmap {
  Index bytes = 0;
  void operator()(void* data) const;
};

using Pages = std::unique_ptr<std::byte, Unmap>;

// Rounds up to whole huge pages.
Pages map_huge_pages(Index bytes);

// Rounds up to small pages only: the next request goes on in the same huge page.
Pages map_shared_huge_pages(Index bytes);

}  // namespace cpu_ops
