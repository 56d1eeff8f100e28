// The choice of ISA and of tuning record, for CPUs that this machine is not.
#include <algorithm>
#include <string_view>

#include "core/platform/dispatch.h"
#include "harness.h"

namespace cpu_ops::test {
namespace {

struct Machine {
  const char* name;
  Features features;
  std::string_view best;
  Vendor vendor = Vendor::kOther;
};

#if defined(__x86_64__)
constexpr Machine kMachines[] = {
    {"Nehalem", {.cpuid_1_ecx = 0x009ce3bd}, "portable"},
    {"Zen 3", {0xfeda3203, 0x219c07a9, 0x0040061c, 0, 0x207}, "avx2"},
    {"Zen 3 with AVX off in XCR0", {0xfeda3203, 0x219c07a9, 0x0040061c, 0, 0x3}, "portable"},
    {"Zen 3 with FMA hidden", {0xfeda2203, 0x219c07a9, 0x0040061c, 0, 0x207}, "portable"},
    {"Knights Landing, with no BW or VL", {0x7ff8f3bf, 0x1c0d23ab, 0x1, 0, 0xe7}, "avx2"},
    {"Alder Lake", {0x7ffafbff, 0x239ca7eb, 0x98c027ac, 0x400810, 0x207}, "avx2_vnni", Vendor::kIntel},
    {"Skylake-X", {0x7ffefbff, 0xd39ffffb, 0x18, 0, 0x2ff}, "avx512"},
    {"Ice Lake, with VNNI and no BF16", {0x7ffefbff, 0xf3bfbffb, 0x40417f5e, 0, 0x2e7}, "avx512_vnni"},
    {"Sapphire Rapids", {0x7ffefbff, 0xf3bfbffb, 0x40417f5e, 0x1c30, 0x602e7}, "avx512_vnni", Vendor::kIntel},
    {"Zen 4", {0x7efa320b, 0xf1bf97a9, 0x00415fde, 0x20, 0x2e7}, "avx512_bf16"},
    {"Zen 4 with AVX-512 off in XCR0", {0x7efa320b, 0xf1bf97a9, 0x00415fde, 0x20, 0x207}, "avx2"},
};
#elif defined(__aarch64__)
constexpr Machine kMachines[] = {
    {"Cortex-A72", {.hwcap = 0x8ff}, "neon"},
    {"Neoverse N1", {.hwcap = 0x10119fff}, "neon_dotprod"},
    {"Neoverse V1", {.hwcap = 0xdfffffff, .hwcap2 = 0x1f201}, "neon_bf16"},
    {"Neoverse V1 with BF16 hidden", {.hwcap = 0xdfffffff, .hwcap2 = 0x1a201}, "neon_dotprod"},
    {"Apple M1", {.hwcap = 0x10119fff}, "neon_dotprod", Vendor::kApple},
    {"Apple M2", {.hwcap = 0x10119fff, .hwcap2 = 0x6181}, "neon_dotprod", Vendor::kApple},
};
#elif defined(__powerpc64__)
constexpr Machine kMachines[] = {
    {"POWER8", {.hwcap = 0xdc0065c2, .hwcap2 = 0xff000000}, "portable"},
    {"POWER9", {.hwcap = 0xdc0065c2, .hwcap2 = 0xbee00000}, "vsx"},
    {"POWER10 with MMA off", {.hwcap = 0xdc0065c2, .hwcap2 = 0xbef40000}, "vsx"},
    {"POWER10", {.hwcap = 0xdc0065c2, .hwcap2 = 0xbef60000}, "vsx_mma"},
};
#else
constexpr Machine kMachines[] = {{"Any", {}, "portable"}};
#endif

TEST(each_machine_gets_the_best_isa_that_it_can_run) {
  for (const Machine& machine : kMachines) {
    // CPU_OPS_ISAS may have left it out.
    if (std::ranges::none_of(built_isas(), [&](const Isa* isa) { return isa->name == machine.best; })) continue;
    CHECK(usable_isas(machine.features, machine.vendor).front()->name == machine.best, machine.name);
  }
  CHECK(usable_isas({}, Vendor::kOther).size() == 1);
}

TEST(each_microarchitecture_gets_its_tuning_record) {
  const auto name = [](Vendor vendor, unsigned family, unsigned model) {
    return std::string_view(tuning_for({vendor, family, model}).name);
  };
  CHECK(name(Vendor::kAmd, 25, 1) == "zen3" && name(Vendor::kAmd, 25, 33) == "zen3");
  CHECK(name(Vendor::kAmd, 25, 17) == "zen4" && name(Vendor::kAmd, 25, 97) == "zen4");
  CHECK(name(Vendor::kAmd, 26, 2) == "zen5");
  CHECK(name(Vendor::kIntel, 6, 85) == "skylake" && name(Vendor::kIntel, 6, 106) == "ice_lake");
  CHECK(name(Vendor::kIntel, 6, 143) == "sapphire_rapids" && name(Vendor::kIntel, 6, 207) == "sapphire_rapids");
  CHECK(name(Vendor::kArm, 0, 0xd0c) == "neoverse_n1" && name(Vendor::kArm, 0, 0xd4f) == "neoverse");
  CHECK(name(Vendor::kApple, 0, 0) == "apple" && name(Vendor::kApple, 0, 0x33) == "apple");
  CHECK(name(Vendor::kIbm, 10, 0) == "power10" && name(Vendor::kIbm, 9, 0).starts_with("generic"));
  CHECK(name(Vendor::kAmd, 6, 85).starts_with("generic") && name(Vendor::kOther, 0, 0).starts_with("generic"));
}

TEST(cache_sizes_are_kept_if_a_cpu_could_have_them_and_replaced_if_not) {
  const Caches fallback = plausible({});
  CHECK(fallback.l1 >= 16 << 10 && fallback.l2 >= 128 << 10);
  for (const Index size : {Index{-1}, Index{1}, Index{512} << 20, INT64_MAX}) {
    CHECK(plausible({size, size}).l1 == fallback.l1 && plausible({size, size}).l2 == fallback.l2, size);
  }
  CHECK(plausible({64 << 10, 0}).l1 == 64 << 10 && plausible({0, 2 << 20}).l2 == 2 << 20);
  CHECK(caches_in_sysfs("/no/such/folder").l2 == 0);
}

}  // namespace
}  // namespace cpu_ops::test
