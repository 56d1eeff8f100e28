// A format that the library does not know runs through linear layers and MoE, given only its class.
#include "core/linear/linear.h"
#include "core/moe/moe.h"
#include "harness.h"
#include "weights.h"

namespace cpu_ops::test {
namespace {

constexpr Dtype kDtype = Dtype::kFloat32;

// Each weight is +1 or -1, in one bit. It is decoded to float32 panels, slice by slice. N is whole panels.
class SignWeight final : public Weight {
 public:
  SignWeight(const Context& context, Index n, Index k) : Weight(context, {kDtype, n, k}), signs_(n / kPanel * k) {
    for (std::uint16_t& bits : signs_) bits = between(0, 0xffff);
  }

  [[nodiscard]] float at(Index row, Index column) const {
    return (signs_[row / kPanel * shape_.k + column] >> row % kPanel & 1) != 0 ? -1 : 1;
  }

  [[nodiscard]] const char* format_name() const override { return "signs"; }
  void choose_slices(const Context&, Index, Blocking& blocking) const override { blocking.slice_k = 64; }
  [[nodiscard]] Index scratch_bytes(const Blocking& blocking) const override { return scratch_panels_bytes(blocking); }
  [[nodiscard]] Prefetch memory_of(const Slice&) const override { return {}; }

  void multiply(const TaskState& task, const Slice& slice, Gemm gemm) const override {
    const Rows<std::byte> panels = scratch_panels(task);
    for (Index p = 0; p < gemm.panels; ++p) {
      float* const panel = reinterpret_cast<float*>(panels.data) + p * panels.stride;
      for (Index i = 0; i < gemm.k * kPanel; ++i) {
        panel[i] = at((slice.panels.begin + p) * kPanel + i % kPanel, slice.k.begin + i / kPanel);
      }
    }
    gemm.b = {panels.data, panels.stride};
    gemm_.multiply(gemm);
  }

 private:
  std::vector<std::uint16_t> signs_;  // [panels][K], with a bit for each column of the panel.
};

StoredWeight packed_copy(const Context& context, const SignWeight& weight) {
  const auto [dtype, n, k] = weight.shape();
  const Buffer values(dtype, n * k);
  for (Index i = 0; i < n * k; ++i) values.set(i, weight.at(i / k, i % k));
  return StoredWeight::packed(context, weight.shape(), {values.at(), k, 1});
}

TEST(a_new_format_runs_a_fused_linear_layer) {
  constexpr Index kM = 7;
  const SignWeight signs(context, 160, 150);
  const Buffer x = Buffer::random(kDtype, kM * 150);
  const Buffer norm = Buffer::random(kDtype, 150);
  const auto run = [&](const Weight* weight) {
    const Buffer out(kDtype, kM * 80);
    const LinearLayer layer = {
        .shape = signs.shape(), .projection = {weight}, .fusion = {{norm.at(), 1}, Activation::kGelu, true}};
    linear(with_threads(context, 2), layer, kM, {.x = {x.at(), 150}, .out = {out.at(), 80}});
    return out;
  };
  CHECK(run(&signs).same_as(run(packed_copy(context, signs).get())));
}

TEST(a_new_format_runs_experts) {
  constexpr Index kSize = 32;
  const SignWeight gate_up(context, 2 * 2 * kSize, kSize);
  const SignWeight down(context, 2 * kSize, kSize);
  const std::int32_t ids[] = {1, 0, 1};
  const float weights[] = {1, 2, 3};
  const Buffer x = Buffer::random(kDtype, 3 * kSize);
  const auto run = [&](const Weight* first, const Weight* second) {
    const Buffer out(kDtype, x.size());
    moe(context, {kDtype, 2, 1, kSize, kSize, {first}, {second}}, 3, {{x.at(), kSize}, ids, weights, out.at()});
    return out;
  };
  CHECK(run(&gate_up, &down).same_as(run(packed_copy(context, gate_up).get(), packed_copy(context, down).get())));
}

}  // namespace
}  // namespace cpu_ops::test
