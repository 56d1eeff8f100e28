// What Inductor's C++ wrapper and AOTInductor call, in place of the dispatcher.
//
// Each function takes the release that generated the call, then its op's `out` and arguments in schema order. What is
// optional is null if absent. It returns null, or an error's text, which lasts until the thread's next error.
#include <cstring>

#include "release.h"
#include "torch/ops.h"

namespace cpu_ops {
namespace {

using Handle = AtenTensorHandle;

// The caller keeps its handle.
Tensor tensor(Handle handle) {
  Handle copy = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(handle, &copy));
  return Tensor(copy);
}

MaybeTensor maybe(Handle handle) { return handle ? MaybeTensor(tensor(handle)) : std::nullopt; }

template <class T>
std::optional<T> maybe(const T* value) {
  return value ? std::optional(*value) : std::nullopt;
}

// Shows the call in torch's profiler, as the dispatcher would.
class Profiled {
 public:
  explicit Profiled(const char* name) { aoti_record_function_start(name, nullptr, nullptr, 0, &record_); }
  Profiled(const Profiled&) = delete;
  Profiled& operator=(const Profiled&) = delete;
  ~Profiled() { aoti_record_function_end(record_); }

 private:
  AtenRecordFunctionHandle record_ = nullptr;
};

template <class Op>
const char* call(const char* name, const char* release, const Op& op) noexcept {
  thread_local std::string error;
  try {
    if (std::strcmp(release, kRelease) != 0) {
      refuse("compiled", "this code was made by cpu-ops ", release, ", but ", kRelease,
             " is installed; compile it again");
    }
    const Profiled profiled(name);
    op();
    return nullptr;
  } catch (const std::exception& exception) {
    return (error = exception.what()).c_str();
  }
}

std::string release() { return kRelease; }

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* cpu_ops_linear(const char* release, Handle out, Handle x, Handle weight, Index columns, Handle bias,
                           Index activation, bool gated, double out_scale, Handle residual, Handle up, Handle up_bias,
                           Handle norm, double norm_eps, Handle late_scale, Handle late_eps, Index kind) {
  return call("cpu_ops::_linear", release, [&] {
    linear_op(tensor(out), tensor(x), tensor(weight), columns, maybe(bias), activation, gated, out_scale,
              maybe(residual), maybe(up), maybe(up_bias), maybe(norm), norm_eps, maybe(late_scale), maybe(late_eps),
              kind);
  });
}

const char* cpu_ops_unpack_rows(const char* release, Handle out, Handle weight, Handle rows, Index depth,
                                std::int32_t dtype) {
  return call("cpu_ops::_unpack_rows", release, [&] {
    const auto type = torch::stable::detail::to<ScalarType>(torch::stable::detail::from(dtype));
    unpack_rows_op(tensor(out), tensor(weight), tensor(rows), depth, type);
  });
}

const char* cpu_ops_write_kv_cache(const char* release, Handle key, Handle value, Handle kv_cache, Handle slot_mapping,
                                   double k_scale, double v_scale) {
  return call("cpu_ops::write_kv_cache", release, [&] {
    write_kv_cache_op(tensor(key), tensor(value), tensor(kv_cache), tensor(slot_mapping), k_scale, v_scale);
  });
}

const char* cpu_ops_paged_attention(const char* release, Handle out, Handle query, Handle kv_cache, Handle block_table,
                                    Handle query_start_loc, Handle seq_lens, const double* scale, bool causal,
                                    const Index* sliding_window, const double* softcap, Handle alibi_slopes,
                                    Handle sinks, double k_scale, double v_scale) {
  return call("cpu_ops::paged_attention", release, [&] {
    paged_attention_op(tensor(out), tensor(query), tensor(kv_cache), tensor(block_table), tensor(query_start_loc),
                       tensor(seq_lens), maybe(scale), causal, maybe(sliding_window), maybe(softcap),
                       maybe(alibi_slopes), maybe(sinks), k_scale, v_scale);
  });
}

const char* cpu_ops_attention(const char* release, Handle out, Handle query, Handle key, Handle value, Handle attn_mask,
                              bool is_causal, const double* scale, bool enable_gqa) {
  return call("cpu_ops::attention", release, [&] {
    attention_op(tensor(out), tensor(query), tensor(key), tensor(value), maybe(attn_mask), is_causal, maybe(scale),
                 enable_gqa);
  });
}
}
#pragma GCC visibility pop

STABLE_TORCH_LIBRARY_FRAGMENT(cpu_ops, m) { m.def("_release() -> str"); }

STABLE_TORCH_LIBRARY_IMPL(cpu_ops, CompositeExplicitAutograd, m) { m.impl("_release", TORCH_BOX(&release)); }

}  // namespace cpu_ops
