// kernel_tests [--isa NAME] [--quick] [--no-threads] [--list]
#include "harness.h"

#include <cstdio>
#include <cstring>
#include <string_view>
#include <thread>
#include <vector>

#include "buffer.h"
#include "core/dispatch.h"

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

void on_threads(Index count, const std::function<void(Index)>& work) {
  std::vector<std::thread> threads;
  for (Index i = 0; i < count; ++i) threads.emplace_back(work, i);
  for (std::thread& thread : threads) thread.join();
}

void backwards_on_this_thread(Index count, const std::function<void(Index)>& work) {
  while (count > 0) work(--count);
}

// No more than was asked for, and full of NaN.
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

}  // namespace cpu_ops::test

int main(int argc, char** argv) {
  using namespace cpu_ops;
  std::vector<const Isa*> isas = usable_isas(host_features());
  Context context = {nullptr, plausible(reported_caches()), 1, test::on_threads, test::fresh_workspace};
  for (int i = 1; i < argc; ++i) {
    const std::string_view flag = argv[i];
    if (flag == "--quick") {
      test::is_quick = true;
    } else if (flag == "--no-threads") {
      context.parallel_for = test::backwards_on_this_thread;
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
