// Runs one layer and the LM head of a Llama on the simulated machine, through the core's real plans.
//
// It reads the fields of Hardware and then those of Workload from its input, and prints an Account of each as JSON.
#include <algorithm>
#include <iostream>
#include <numeric>

#include "core/attention/paged.h"
#include "core/attention/rotary.h"
#include "core/linear/linear.h"
#include "core/parallel/workers.h"
#include "core/platform/dispatch.h"
#include "core/weights/packed.h"
#include "core/weights/placement.h"
#include "machine.h"
#include "priced_kernels.h"

namespace simulator {
namespace {

using namespace cpu_ops;

constexpr Index kBytes = 2;

struct Workload {
  Index hidden = 0;
  Index intermediate = 0;
  Index heads = 0;
  Index kv_heads = 0;
  Index head_size = 0;
  Index vocabulary = 0;
  Index requests = 0;
  Index context = 0;  // The tokens of each request, with the new one.
};

// Zeroed memory that starts on a cache line, and lasts until the program ends.
std::byte* allocate(Index bytes) { return new (std::align_val_t{kCacheLine}) std::byte[bytes](); }

// A packed weight of zeros, placed as the server places it, and its plan.
class Linear {
 public:
  Linear(const Context& context, Index m, Index n, Index k, const Fusion& fusion, bool has_residual = false)
      : weight_(make_weight(context, {kDtype, n, k}, fusion.gated ? 2 : 1)),
        plan_(context, {weight_->shape(), {weight_.get()}, {}, fusion}, m),
        buffers_{{allocate(m * k * kBytes), k},
                 {has_residual ? allocate(m * n * kBytes) : nullptr, n},
                 {allocate(m * n * kBytes), n}},
        workspace_(allocate(plan_.workspace_bytes())) {}

  void run() const { plan_.run(buffers_, workspace_); }

 private:
  static std::unique_ptr<Weight> make_weight(const Context& context, const WeightShape& shape, Index parts) {
    const Index size = packed::size_bytes(context, shape);
    const std::span bytes(allocate(size), size);
    Context one_thread = context;
    one_thread.threads = 1;
    packed::pack(one_thread, shape, {allocate(shape.k * kBytes), 0, 1}, bytes.data());
    std::unique_ptr weight = open_weight(context, "simulator", bytes, kDtype);
    const std::vector<Interval> ranges = ranges_by_node(*weight, bytes, parts, context.nodes);
    for (Index i = 0; i < std::ssize(ranges); ++i) Machine::get().place(&bytes[ranges[i].begin], i % context.nodes);
    return weight;
  }

  std::unique_ptr<Weight> weight_;
  LinearPlan plan_;
  LinearBuffers buffers_;
  std::byte* workspace_;
};

// The rotary write and the attention of one decode token for each request.
class Attention {
 public:
  Attention(const Context& context, const Workload& work)
      : context_(context),
        width_(ceil_div(work.context, kTileTokens)),
        cache_(make_cache(context, work, work.requests * width_)),
        plan_(context,
              {.dtype = kDtype,
               .heads = work.heads,
               .kv_heads = work.kv_heads,
               .head_size = work.head_size,
               .cache = cache_,
               .causal = true},
              {work.requests, work.requests}),
        workspace_(allocate(plan_.workspace_bytes())),
        starts_(work.requests + 1),
        lengths_(work.requests, static_cast<std::int32_t>(work.context)),
        table_(cache_.blocks) {
    std::iota(starts_.begin(), starts_.end(), 0);
    std::iota(table_.begin(), table_.end(), 0);
    for (Index i = 0; i < work.requests; ++i) slots_.push_back(i * width_ * kTileTokens + work.context - 1);
    const Index token = work.heads * work.head_size;
    const Heads<const std::byte> heads = {allocate(work.requests * token * kBytes), token, work.head_size};
    const Rows<const float> angles = {reinterpret_cast<float*>(allocate(work.head_size * 4)), 0};
    std::byte* const out = allocate(work.requests * token * kBytes);
    write_ = {work.heads, heads, heads, heads, slots_, angles, angles};
    write_.out = out;
    batch_ = {work.requests, heads, out, starts_, lengths_, {table_.data(), width_}, width_};
  }

  void run() const {
    rotary_write(context_, cache_, write_);
    plan_.run(batch_, workspace_);
  }

 private:
  // A head's pages are on the node whose workers first wrote to them.
  static KvCache make_cache(const Context& context, const Workload& work, Index blocks) {
    const Index head = 2 * kTileTokens * work.head_size;
    std::byte* const memory = allocate(blocks * work.kv_heads * head * kBytes);
    for (Index i = 0; i < blocks * work.kv_heads; ++i) {
      Machine::get().place(memory + i * head * kBytes, node_of(i % work.kv_heads, work.kv_heads, context.nodes));
    }
    return {kDtype, blocks, work.kv_heads, {kTileTokens, work.head_size}, {memory, work.kv_heads * head, head}};
  }

  Context context_;
  Index width_;  // Of the block table.
  KvCache cache_;
  PagedAttentionPlan plan_;
  std::byte* workspace_;
  std::vector<std::int32_t> starts_;
  std::vector<std::int32_t> lengths_;
  std::vector<std::int32_t> table_;
  std::vector<Index> slots_;
  RotaryWrite write_;
  PagedBatch batch_;
};

// The first run finds the prices. Of the others, the one whose serial part was least disturbed counts.
template <class Op>
void simulate(const char* name, const Op& op) {
  const auto run = [&] { return Machine::get().run([&] { op.run(); }); };
  run();
  const Account account = std::ranges::min({run(), run(), run()}, {}, &Account::seconds);
  std::cout << R"({"op": ")" << name << R"(", "seconds": )" << account.seconds << R"(, "serial": )" << account.serial
            << R"(, "barriers": )" << account.barriers << R"(, "staging": )" << account.staging << R"(, "arithmetic": )"
            << account.arithmetic << R"(, "remote_bytes": )" << account.remote_bytes << R"(, "busiest_node_bytes": )"
            << std::ranges::max(account.bytes_by_node) << "}\n";
}

void simulate_step(const Context& context, const Workload& work) {
  const Index m = work.requests;
  const std::byte* const norm = allocate(work.hidden * kBytes);
  const Index qkv = (work.heads + 2 * work.kv_heads) * work.head_size;
  simulate("qkv", Linear(context, m, qkv, work.hidden, {{norm, 1}}));
  simulate("attention", Attention(context, work));
  simulate("output", Linear(context, m, work.hidden, work.heads * work.head_size, {}, true));
  simulate("gate_up", Linear(context, m, 2 * work.intermediate, work.hidden, {{norm, 1}, Activation::kSilu, true}));
  simulate("down", Linear(context, m, work.hidden, work.intermediate, {}, true));
  simulate("head", Linear(context, m, work.vocabulary, work.hidden, {}));
}

}  // namespace
}  // namespace simulator

int main() {
  using namespace simulator;
  Hardware& hardware = Machine::get().hardware;
  Workload work;
  std::cin >> hardware.cores >> hardware.nodes >> hardware.core_bandwidth >> hardware.node_bandwidth >>
      hardware.barrier_seconds >> work.hidden >> work.intermediate >> work.heads >> work.kv_heads >> work.head_size >>
      work.vocabulary >> work.requests >> work.context;
  if (!std::cin) {
    std::cerr << "simulator: the input must be 13 numbers\n";
    return 2;
  }
  const Isa isa = with_priced_kernels(*usable_isas(host_features(), host_model().vendor).front());
  simulate_step({.isa = &isa,
                 .tuning = &tuning_for(host_model()),
                 .caches = plausible(reported_caches()),
                 .threads = hardware.cores,
                 .parallel_for = Machine::parallel_for,
                 .nodes = hardware.nodes},
                work);
}
