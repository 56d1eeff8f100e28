// The tuning records. To tune a CPU, change an entry of its record, and keep the change if `cpu-ops bench` is faster.
#include "core/platform/tuning.h"

namespace cpu_ops {
namespace {

// A record lists only what was measured to differ from the defaults.
constexpr Tuning kGeneric;
constexpr Tuning kGenericX86 = {.name = "generic_x86", .compress_bfloat16 = true};
constexpr Tuning kZen3 = {.name = "zen3", .compress_bfloat16 = true};
// Zen 4 has not been timed with plain weights, and follows Zen 5, whose kernels it runs.
constexpr Tuning kZen4 = {.name = "zen4", .transposed_in_place_rows = 8, .compress_bfloat16 = true};
constexpr Tuning kZen5 = {
    .name = "zen5", .quantized_slice_l1 = 4, .transposed_in_place_rows = 8, .compress_bfloat16 = true};
constexpr Tuning kSkylake = {.name = "skylake", .compress_bfloat16 = true};
constexpr Tuning kIceLake = {.name = "ice_lake", .compress_bfloat16 = true};
constexpr Tuning kSapphireRapids = {.name = "sapphire_rapids", .compress_bfloat16 = true};

// The next records have not been timed. They follow from the shapes of the microkernels and from published figures.
//
// - ARM's int8 microkernels read 16 rows of A again for every four columns. With half of L1 for a slice of B, those
//   rows fit in the other half.
// - A core with matrix instructions multiplies at least twice as many rows as Zen 3 in the time that a weight takes to
//   arrive. An Apple core has about as many FMAs as Zen 3, and twice its memory bandwidth.
// - With matrix instructions, the microkernel for one row reads two panels, not four.
constexpr Tuning kNeoverseN1 = {.name = "neoverse_n1", .quantized_slice_l1 = 0.5};
constexpr Tuning kNeoverse = {
    .name = "neoverse", .rows_per_read = 8, .quantized_slice_l1 = 0.5, .hardware_prefetch_streams = 2};
constexpr Tuning kApple = {.name = "apple", .rows_per_read = 2, .quantized_slice_l1 = 0.5};
constexpr Tuning kPower10 = {.name = "power10", .rows_per_read = 8, .hardware_prefetch_streams = 2};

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
    {Vendor::kAmd, 0x1a, 0x40, 0x7f, &kZen5},    // Also Zen 6, at 0x50 to 0x57, which has not been timed.
    {Vendor::kIntel, 6, 0x55, 0x55, &kSkylake},  // Also Cascade Lake and Cooper Lake.
    {Vendor::kIntel, 6, 0x6a, 0x6c, &kIceLake},
    {Vendor::kIntel, 6, 0x8f, 0x8f, &kSapphireRapids},
    {Vendor::kIntel, 6, 0xad, 0xae, &kSapphireRapids},  // Granite Rapids, which has not been timed.
    {Vendor::kIntel, 6, 0xcf, 0xcf, &kSapphireRapids},  // Emerald Rapids, which has nearly the same core.
    {Vendor::kArm, 0, 0xd0c, 0xd0c, &kNeoverseN1},
    {Vendor::kArm, 0, 0xd40, 0xd40, &kNeoverse},  // V1
    {Vendor::kArm, 0, 0xd49, 0xd49, &kNeoverse},  // N2
    {Vendor::kArm, 0, 0xd4f, 0xd4f, &kNeoverse},  // V2
    {Vendor::kArm, 0, 0xd84, 0xd84, &kNeoverse},  // V3
    {Vendor::kArm, 0, 0xd8e, 0xd8e, &kNeoverse},  // N3
    {Vendor::kApple, 0, 0x000, 0xfff, &kApple},
    {Vendor::kIbm, 10, 0, 0, &kPower10},  // Also POWER11.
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
