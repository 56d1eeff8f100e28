// Registers the ops that compiled graphs call.
//
// Such an op is a function `Tensor op(MaybeTensor out, arguments...)`, which allocates its result only if `out` is
// absent. Passing `out` lets Inductor plan and reuse the memory.
#pragma once

#include <torch/csrc/stable/library.h>

#include <string>

#include "torch/support/argument.h"

namespace cpu_ops {

template <auto kOp>
struct Overloads;

template <class... Arguments, Tensor (*kOp)(MaybeTensor, Arguments...)>
struct Overloads<kOp> {
  static Tensor allocating(Arguments... arguments) { return kOp(std::nullopt, std::forward<Arguments>(arguments)...); }
  static void into(Tensor out, Arguments... arguments) { kOp(std::move(out), std::forward<Arguments>(arguments)...); }
};

// Defines two torch ops: `name`, which returns its result, and `_name_out`, which takes it as a first argument.
//
// They are registered for every device, so that a tensor on the wrong one reaches our checks and is refused by name.
// A schema must have no strings or lists, which Inductor's C++ wrapper can pass only through Python.
template <auto kOp, class Library>
void define_with_out(Library& library, const std::string& name, const std::string& arguments) {
  const std::string out_name = (name.starts_with('_') ? "" : "_") + name + "_out";
  library.def((name + "(" + arguments + ") -> Tensor").c_str());
  library.def((out_name + "(Tensor(a!) out, " + arguments + ") -> ()").c_str());
  static Library kernels(Library::Kind::IMPL, "cpu_ops", "CompositeExplicitAutograd", __FILE__, __LINE__);
  kernels.impl(name.c_str(), TORCH_BOX(&Overloads<kOp>::allocating));
  kernels.impl(out_name.c_str(), TORCH_BOX(&Overloads<kOp>::into));
}

}  // namespace cpu_ops
