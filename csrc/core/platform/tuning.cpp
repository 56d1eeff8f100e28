// The tuning records. To tune a CPU, change an entry of its record, and keep the change if `cpu-ops bench` is faster.
#include "core/platform/tuning.h"

namespace cpu_ops {
namespace {

// A record lists only what was measured to differ from the defaults.
constexpr Tuning kGeneric;
constexpr Tuning kGenericX86 = {.name = "generic_x86", .compress_bfloat16 = true};
constexpr Tuning kZen3 = {.name = "zen3", .compress_bfloat16 = true};
constexpr Tuning kZen4 = {.name = "zen4", .compress_bfloat16 = true};
constexpr Tuning kZen5 = {.name = "zen5", .compress_bfloat16 = true};
constexpr Tuning kSkylake = {.name = "skylake", .compress_bfloat16 = true};
constexpr Tuning kIceLake = {.name = "ice_lake", .compress_bfloat16 = true};
constexpr Tuning kSapphireRapids = {.name = "sapphire_rapids", .compress_bfloat16 = true};

struct Models {
  Vendor vendor;
  unsigned family;
  unsigned first_model;
  unsigned last_model;
  const Tuning* tuning;
};

constexpr Models kModels[] = {
    {Vendor::kAmd, 0x19, 0x00, 0x0f, &kZen3},
    {Vendor::kAmd, 0x19, 0x10, 0x1f, &kZen4},
    {Vendor::kAmd, 0x19, 0x20, 0x5f, &kZen3},
    {Vendor::kAmd, 0x19, 0x60, 0xaf, &kZen4},
    {Vendor::kAmd, 0x1a, 0x00, 0x2f, &kZen5},
    {Vendor::kAmd, 0x1a, 0x40, 0x4f, &kZen5},
    {Vendor::kAmd, 0x1a, 0x60, 0x7f, &kZen5},
    {Vendor::kIntel, 6, 0x55, 0x55, &kSkylake},  // Also Cascade Lake and Cooper Lake.
    {Vendor::kIntel, 6, 0x6a, 0x6c, &kIceLake},
    {Vendor::kIntel, 6, 0x8f, 0x8f, &kSapphireRapids},
    {Vendor::kIntel, 6, 0xcf, 0xcf, &kSapphireRapids},  // Emerald Rapids, which has nearly the same core.
};

#if defined(__x86_64__)
constexpr bool kIsX86 = true;
#else
constexpr bool kIsX86 = false;
#endif

}  // namespace

const Tuning& tuning_for(const CpuModel& cpu) {
  for (const Models& models : kModels) {
    const bool in_range = cpu.model >= models.first_model && cpu.model <= models.last_model;
    if (cpu.vendor == models.vendor && cpu.family == models.family && in_range) return *models.tuning;
  }
  return kIsX86 ? kGenericX86 : kGeneric;
}

}  // namespace cpu_ops
