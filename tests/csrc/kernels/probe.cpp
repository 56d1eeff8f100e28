// The build compiles this file once for each ISA, with that ISA's flags. It defines ISA as the name of the ISA, VECTOR
// as its most derived vector type, and HEADER as the header of that type.
#include "probe.h"

#include HEADER
#include "kernels/simd/math.h"

namespace cpu_ops::test {
namespace {

using V = VECTOR;

template <class T>
constexpr Conversions kConversions = {
    .load =
        [](const std::byte* from, Index count, float* to) {
          for (Index i = 0; i < count; i += V::kLanes)
            store_some<V>(to + i, load_some<V>(as<T>(from) + i, count - i), count - i);
        },
    .store =
        [](const float* from, Index count, std::byte* to) {
          for (Index i = 0; i < count; i += V::kLanes)
            store_some<V>(as<T>(to) + i, load_some<V>(from + i, count - i), count - i);
        },
    .columns =
        [](const std::byte* rows, Index stride, float* to) {
          V::for_each_column(as<T>(rows), stride, [&](int, V::Floats column) {
            V::store(to, column);
            to += V::kLanes;
          });
        },
};

template <class T>
void load_float8(const std::byte* from, float* out) {
  V::store(out, V::load(as<T>(from)) / kLoadFactor<T>);
}

template <int kItemBytes>
void transpose(const std::byte* rows, Index stride_bytes, std::byte* panel) {
  V::transpose<kItemBytes>([&](int n) { return rows + n * stride_bytes; }, panel);
}

}  // namespace

namespace probe {

extern constinit const VectorProbe ISA = {
    .lanes = V::kLanes,
    .fused = V::kHasFma,
    .conversions = {kConversions<float>, kConversions<BFloat16>, kConversions<Float16>},
    .broadcast = [](float x, float* out) { V::store(out, V::broadcast(x)); },
    .fma = [](const float* a, const float* b, const float* c,
              float* out) { V::store(out, V::fma(V::load(a), V::load(b), V::load(c))); },
    .max = [](const float* a, const float* b, float* out) { V::store(out, V::max(V::load(a), V::load(b))); },
    .reduce_max = [](const float* x) { return V::reduce_max(V::load(x)); },
    .reduce_sum = [](const float* x) { return V::reduce_sum(V::load(x)); },
    .exp = [](const float* x, float* out) { V::store(out, cpu_ops::exp<V>(V::load(x))); },
    .tanh = [](const float* x, float* out) { V::store(out, cpu_ops::tanh<V>(V::load(x))); },
    .load_signed_bytes = [](const std::byte* from, std::int32_t* out) { write(out, V::load_signed_bytes(from)); },
    .store_low_bytes = [](const std::int32_t* x, std::byte* out) { V::store_low_bytes(out, read<V::Bits>(x)); },
    .byte_to_top = [](const std::int32_t* x, int byte,
                      std::int32_t* out) { write(out, V::byte_to_top(read<V::Bits>(x), byte)); },
    .load_float8 = {load_float8<Float8E4M3>, load_float8<Float8E5M2>},
    .transpose = {transpose<2>, transpose<4>, transpose<8>},
};

}  // namespace probe
}  // namespace cpu_ops::test
