// Ops that pin torch's threads to CPUs, and that measure the machine's roofline.
#include <sched.h>
#include <torch/csrc/stable/library.h>

#include <atomic>
#include <vector>

#include "torch/support/argument.h"
#include "torch/support/runtime.h"
#include "torch/support/threads.h"

namespace cpu_ops {
namespace {

// Pins thread i of the caller's OpenMP pool to cpus[i]. The caller is thread 0. Returns how many threads were pinned.
Index bind_threads(const std::vector<Index>& cpus) {
  std::atomic<Index> bound = 0;
#if defined(__linux__)
  const Context context = current_context();
  context.parallel_for(min(context.threads, std::ssize(cpus)), [&](Index thread) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpus[thread], &set);
    if (sched_setaffinity(0, sizeof set, &set) == 0) ++bound;
  });
#endif
  return bound;
}

// Runs the multiply instructions for the dtype of `like` on all threads. Returns the floating-point operations done.
Index peak_multiply_add(const Tensor& like, Index rounds) {
  const Context context = current_context();
  const Kernels& kernels = context.kernels(Argument("_peak_multiply_add", "like", like).float_dtype());
  std::atomic<Index> operations = 0;
  context.parallel_for(context.threads, [&](Index) {
    float sink = 0.5F;
    operations += kernels.roofline.multiply_add(rounds, &sink);
  });
  return operations;
}

// Each thread reads its share of the tensor once.
void peak_read(Tensor tensor) {
  const Context context = current_context();
  Argument data("_peak_read", "data", std::move(tensor));
  const Index share = data.with_dtype(ScalarType::Byte).with_dims(1, "[bytes]").dense().size(0) / context.threads;
  context.parallel_for(context.threads, [&](Index thread) {
    float sink = 0;
    context.kernels(Dtype::kFloat32).roofline.read(data.bytes() + thread * share, share, &sink);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def("_bind_threads(int[] cpus) -> int");
  m.def("_trust_openmp() -> ()");
  m.def("_allocate_streamed(int bytes) -> Tensor");
  m.def("_peak_multiply_add(Tensor like, int rounds) -> int");
  m.def("_peak_read(Tensor data) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) {
  m.impl("_bind_threads", TORCH_BOX(&bind_threads));
  m.impl("_trust_openmp", TORCH_BOX(&trust_openmp));
  m.impl("_allocate_streamed", TORCH_BOX(&allocate_streamed));
  m.impl("_peak_multiply_add", TORCH_BOX(&peak_multiply_add));
  m.impl("_peak_read", TORCH_BOX(&peak_read));
}

}  // namespace cpu_ops
