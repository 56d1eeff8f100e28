#include "torch/support/c_call.h"

#include <torch/csrc/stable/library.h>

#include <cstring>
#include <string>

#include "release.h"
#include "torch/support/profiler.h"

namespace cpu_ops {
namespace {

std::string this_release() { return kRelease; }

}  // namespace

const char* guarded_call(const char* name, const char* release, FunctionRef<void()> op) noexcept {
  thread_local std::string error;
  try {
    if (std::strcmp(release, kRelease) != 0) {
      refuse("compiled", "this code was made by cpu-ops ", release, ", but ", kRelease,
             " is installed; compile it again");
    }
    const ProfilerScope scope(name);
    op();
    return nullptr;
  } catch (const std::exception& exception) {
    return (error = exception.what()).c_str();
  }
}

Tensor borrow(AtenTensorHandle handle) {
  AtenTensorHandle copy = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(handle, &copy));
  return Tensor(copy);
}

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) { m.def("_release() -> str"); }

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) { m.impl("_release", TORCH_BOX(&this_release)); }

}  // namespace cpu_ops
