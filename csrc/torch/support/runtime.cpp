#include "torch/support/runtime.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <string>

#include "core/platform/dispatch.h"
#include "torch/support/argument.h"
#include "torch/support/threads.h"

namespace cpu_ops {
namespace {

// Each calling thread has a workspace of its own, so several threads may run ops at once. It only ever grows.
std::byte* workspace(Index bytes) {
  thread_local Pages memory;
  if (!memory || bytes > memory.get_deleter().bytes) memory = map_huge_pages(bytes);
  return memory.get();
}

const std::vector<const Isa*>& host_isas() {
  static const std::vector<const Isa*> isas = usable_isas(host_features(), host_model().vendor);
  return isas;
}

// The active ISA. If the user's setting is bad, `isa` is null and the first op throws `refusal`. So `import cpu_ops`
// never fails because of a setting.
struct Choice {
  std::atomic<const Isa*> isa = host_isas().front();
  std::string refusal;
};

Choice& choice() {
  static Choice instance;
  return instance;
}

std::string available_isas() {
  std::string names;
  for (const Isa* isa : host_isas()) names.append(names.empty() ? "" : ", ").append(isa->name);
  return names;
}

void select_isa(const std::string& name) {
  for (const Isa* isa : host_isas()) {
    if (isa->name != name) continue;
    choice().isa = isa;
    return;
  }
  choice().refusal = "CPU_OPS_ISA is '" + name + "', but this CPU takes one of: " + available_isas();
  choice().isa = nullptr;
}

thread_local bool checks_only = false;

void set_checks_only(bool value) { checks_only = value; }

std::atomic<Index> numa_nodes = 1;

void set_numa_nodes(Index nodes) {
  if (nodes < 1 || nodes > kMaxNodes)
    refuse("set_numa_nodes", "nodes is ", nodes, ", but must be from 1 to ", kMaxNodes);
  numa_nodes = nodes;
}

std::atomic<Index> threads_per_l3 = 0;

void set_threads_per_l3(Index threads) { threads_per_l3 = threads; }

Index nodes_in_use() { return current_context().nodes; }

std::string active_isa() { return current_context().isa->name; }

// Softmax weights are the A operand of attention's second GEMM, so they are rounded if that multiplies bfloat16.
bool rounds_softmax_weights() { return current_context().kernels(Dtype::kBFloat16).gemm.a_bytes == 2; }

std::string tuning_name() { return current_context().tuning->name; }

std::tuple<Index, Index> cache_sizes() {
  const Caches caches = current_context().caches;
  return {caches.l1, caches.l2};
}

}  // namespace

Context current_context() {
  static const Caches caches = plausible(reported_caches());
  static const Tuning& tuning = tuning_for(host_model());
  const Isa* const isa = choice().isa;
  if (!isa) throw std::invalid_argument(choice().refusal);
  const Index threads = torch::stable::get_num_threads();
  const Index nodes = numa_nodes;
  return {.isa = isa,
          .tuning = &tuning,
          .caches = caches,
          .threads = threads,
          .parallel_for = parallel_for,
          .workspace = workspace,
          .checks_only = checks_only,
          .nodes = threads % nodes == 0 ? nodes : 1,
          .threads_per_l3 = threads_per_l3};
}

Tensor allocate_streamed(Index bytes) {
  constexpr Index kSmall = 1 << 17;  // Below this, rounding up to whole pages could waste more than 3%.
  if (bytes < kSmall) {
    Tensor zeros = allocate(std::array{bytes}, ScalarType::Byte);
    std::fill_n(static_cast<std::byte*>(zeros.data_ptr()), bytes, std::byte{0});
    return zeros;
  }
  Pages memory = map_shared_huge_pages(bytes);
  if (numa_nodes > 1) keep_pages_small(memory.get(), memory.get_deleter().bytes);
  return tensor_of(std::move(memory), bytes);
}

Tensor tensor_of(Pages memory, Index bytes) {
  const Unmap unmap = memory.get_deleter();
  return torch::stable::from_blob(memory.release(), {bytes}, {1},
                                  torch::stable::Device(torch::headeronly::DeviceType::CPU), ScalarType::Byte, unmap);
}

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) {
  m.def("_select_isa(str name) -> ()");
  m.def("_set_checks_only(bool value) -> ()");
  m.def("_set_numa_nodes(int nodes) -> ()");
  m.def("_set_threads_per_l3(int threads) -> ()");
  m.def("_numa_nodes() -> int");
  m.def("_active_isa() -> str");
  m.def("_available_isas() -> str");
  m.def("_rounds_softmax_weights() -> bool");
  m.def("_tuning_name() -> str");
  m.def("_cache_sizes() -> (int, int)");
}

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) {
  m.impl("_select_isa", TORCH_BOX(&select_isa));
  m.impl("_set_checks_only", TORCH_BOX(&set_checks_only));
  m.impl("_set_numa_nodes", TORCH_BOX(&set_numa_nodes));
  m.impl("_set_threads_per_l3", TORCH_BOX(&set_threads_per_l3));
  m.impl("_numa_nodes", TORCH_BOX(&nodes_in_use));
  m.impl("_active_isa", TORCH_BOX(&active_isa));
  m.impl("_available_isas", TORCH_BOX(&available_isas));
  m.impl("_rounds_softmax_weights", TORCH_BOX(&rounds_softmax_weights));
  m.impl("_tuning_name", TORCH_BOX(&tuning_name));
  m.impl("_cache_sizes", TORCH_BOX(&cache_sizes));
}

}  // namespace cpu_ops
