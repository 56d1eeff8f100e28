// kernel_tests [--isa NAME] [--quick] [--no-threads] [--list]
#include "harness.h"

#include <cstdio>
#include <cstring>
#include <string_view>
#include <thread>
#include <vector>

#include "buffer.h"
#include "core/platform/dispatch.h"

namespace cpu_ops::test {
namespace {

struct Test {
  const char* name;
  void (*body)(const Context&);
};

std::vector<Test>& tests() {
  static std::vector<Test> all;
  return all;
}

bool is_quick = false;

void on_threads(Index count, FunctionRef<void(Index)> work) {
  std::vector<std::thread> threads;
  for (Index i = 0; i < count; ++i) threads.emplace_back(work, i);
  for (std::thread& thread : threads) thread.join();
}

void backwards_on_this_thread(Index count, FunctionRef<void(Index)> work) {
  while (count > 0) work(--count);
}

// The workspace is no larger than was asked for and is full of NaN, so that overruns and uninitialised reads show.
std::byte* fresh_workspace(Index bytes) {
  static std::unique_ptr<Guarded> memory;
  memory = std::make_unique<Guarded>(round_up(bytes, kCacheLine));
  return memory->data();
}

int run(const Context& context) {
  int failed = 0;
  for (const Test& test : tests()) {
    try {
      test.body(context);
    } catch (const std::exception& error) {
      std::printf("%s %s: %s\n", context.isa->name, test.name, error.what());
      ++failed;
    }
  }
  std::printf("%s: %d passed, %d failed\n", context.isa->name, static_cast<int>(tests().size()) - failed, failed);
  return failed;
}

}  // namespace

bool add_test(const char* name, void (*body)(const Context&)) {
  tests().push_back({name, body});
  return true;
}

bool quick() { return is_quick; }

Context with_threads(Context context, Index threads) {
  context.threads = threads;
  return context;
}

Context without_threads(Context context) {
  context.parallel_for = backwards_on_this_thread;
  return context;
}

Index between(Index low, Index high) {
  return low + static_cast<Index>((random_value() + 1) / 2 * static_cast<double>(high - low + 1));
}

Index up_to(Index high) { return between(1, max(1, high >> between(0, 10))); }

Tuning random_tuning() {
  const auto share = [] { return static_cast<double>(up_to(4096)) / 1024; };
  const Index attention_min_rows = up_to(64);
  return {.rows_per_read = up_to(32),
          .weights_per_worker = up_to(1 << 16),
          .attention_per_worker = up_to(1 << 16),
          .kv_writes_per_worker = up_to(1 << 12),
          .mc = up_to(256),
          .nc_panels = up_to(64),
          .narrow_nc_panels = up_to(16),
          .stripe_panels = up_to(256),
          .wide_nc_panels = up_to(128),
          .wide_stripe_panels = up_to(1024),
          .shared_a_workers = between(0, 2),
          .shared_a_rows = up_to(32),
          .a_block_l2 = share() / 4,
          .packed_slice_l1 = share(),
          .quantized_slice_l1 = share(),
          .plain_slice_l1 = share(),
          .in_place_slice_l2 = share(),
          .transposed_slice_k = up_to(1024),
          .hardware_prefetch_streams = between(1, 8),
          .transposed_in_place_rows = between(0, 32),
          .quantized_in_place_rows = between(0, 32),
          .attention_min_rows = attention_min_rows,
          .attention_max_rows = attention_min_rows + up_to(256),
          .attention_rows_l2 = share(),
          .moe_rows_per_expert = up_to(512)};
}

}  // namespace cpu_ops::test

int main(int argc, char** argv) {
  using namespace cpu_ops;
  std::vector<const Isa*> isas = usable_isas(host_features(), host_model().vendor);
  Context context = {nullptr, &tuning_for(host_model()), plausible(reported_caches()),
                     1,       test::on_threads,          test::fresh_workspace};
  for (int i = 1; i < argc; ++i) {
    const std::string_view flag = argv[i];
    if (flag == "--quick") {
      test::is_quick = true;
    } else if (flag == "--no-threads") {
      context = test::without_threads(context);
    } else if (flag == "--isa" && i + 1 < argc) {
      std::erase_if(isas, [name = std::string_view(argv[++i])](const Isa* isa) { return isa->name != name; });
    } else if (flag == "--list") {
      for (const Isa* isa : isas) std::puts(isa->name);
      return 0;
    } else {
      std::fprintf(stderr, "kernel_tests: unknown argument %s\n", argv[i]);
      return 2;
    }
  }
  if (isas.empty()) std::fputs("kernel_tests: this CPU cannot run that ISA\n", stderr);
  int failed = isas.empty() ? 1 : 0;
  for (const Isa* isa : isas) {
    context.isa = isa;
    failed += test::run(context);
  }
  return failed == 0 ? 0 : 1;
}
