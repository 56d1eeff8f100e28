// The ops that compiled graphs call. Each writes to `out` if it is given one, so that Inductor can plan the memory.
#pragma once

#include <torch/csrc/stable/library.h>

#include <optional>
#include <string>

#include "torch/argument.h"

namespace cpu_ops {

using MaybeTensor = std::optional<Tensor>;

// `weight` is plain, or packed with so many `columns`. With `up`, it is the gate alone. With `norm`, x goes through
// RMSNorm. The late tensors replace out_scale and norm_eps: under dynamic=True, Dynamo turns floats into tensors.
// `kind` is for the compiler, which cannot read a header: weights of one kind can be `weight` and `up`.
Tensor linear_op(MaybeTensor out, Tensor x, Tensor weight, Index columns, MaybeTensor bias, Index activation,
                 bool gated, double out_scale, MaybeTensor residual, MaybeTensor up, MaybeTensor up_bias,
                 MaybeTensor norm, double norm_eps, MaybeTensor late_scale, MaybeTensor late_eps, Index kind);

Tensor unpack_rows_op(MaybeTensor out, Tensor weight, Tensor rows, Index depth, ScalarType type);

void write_kv_cache_op(Tensor key, Tensor value, const Tensor& kv_cache, Tensor slot_mapping, double k_scale,
                       double v_scale);

Tensor paged_attention_op(MaybeTensor out, Tensor query, const Tensor& kv_cache, Tensor block_table,
                          Tensor query_start_loc, Tensor seq_lens, std::optional<double> scale, bool causal,
                          std::optional<Index> sliding_window, std::optional<double> softcap, MaybeTensor alibi_slopes,
                          MaybeTensor sinks, double k_scale, double v_scale);

Tensor attention_op(MaybeTensor out, Tensor query, Tensor key, Tensor value, MaybeTensor attn_mask, bool is_causal,
                    std::optional<double> scale, bool enable_gqa);

template <auto kOp>
struct Forms;

template <class... Arguments, Tensor (*kOp)(MaybeTensor, Arguments...)>
struct Forms<kOp> {
  static Tensor allocating(Arguments... arguments) { return kOp(std::nullopt, std::forward<Arguments>(arguments)...); }
  static void into(Tensor out, Arguments... arguments) { kOp(std::move(out), std::forward<Arguments>(arguments)...); }
};

// Registers such a function twice: as `name`, which allocates its result, and as `_name_out`, which takes it first.
template <auto kOp, class Library>
void define_with_out(Library& library, const std::string& name, const std::string& arguments) {
  const std::string out_name = (name.starts_with('_') ? "" : "_") + name + "_out";
  library.def((name + "(" + arguments + ") -> Tensor").c_str());
  library.def((out_name + "(Tensor(a!) out, " + arguments + ") -> ()").c_str());
  static Library kernels(Library::Kind::IMPL, "cpu_ops", "CompositeExplicitAutograd", __FILE__, __LINE__);
  kernels.impl(name.c_str(), TORCH_BOX(&Forms<kOp>::allocating));
  kernels.impl(out_name.c_str(), TORCH_BOX(&Forms<kOp>::into));
}

}  // namespace cpu_ops
