"""Lowers our ops to calls that write into a buffer which Inductor allocates, so that it can plan and reuse the memory.

Inductor's Python wrapper calls an op's `_out` form. Its C++ wrapper calls the op's C function, as described in
csrc/torch/support/c_call.h.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V

from cpu_ops._runtime.library import graph_ops, ops
from inductor_lowerings._fx.graph import aten, is_call, only_user
from inductor_lowerings._fx.strides import strides_matter

_C_TYPES = {"Tensor": "AtenTensorHandle", "int": "int64_t", "float": "double", "bool": "bool", "ScalarType": "int32_t"}

# Compiled code is not linked with our library, whose path differs from one machine to the next. It looks each function
# up in the copy that `import cpu_ops` has loaded.
_C_FUNCTION_CLASS = """#include <dlfcn.h>
template <class... Arguments>
struct CpuOpsFunction {
    const char* (*function)(const char*, const void* const*);

    explicit CpuOpsFunction(const char* name) {
        void* library = dlopen("libcpu_ops.so", RTLD_LAZY | RTLD_NOLOAD);
        function = reinterpret_cast<decltype(function)>(dlsym(library ? library : RTLD_DEFAULT, name));
    }

    const char* operator()(const char* release, Arguments... arguments) const {
        const void* const pointers[] = {&arguments...};
        return function ? function(release, pointers) : "import cpu_ops before this code is loaded";
    }
};"""


def _c_type(formal: Any) -> str:
    optional = isinstance(formal.real_type, torch.OptionalType)
    element = formal.real_type.getElementType() if optional else formal.real_type
    plain = _C_TYPES[str(element).replace("SymInt", "int")]
    return f"const {plain}*" if optional and element != torch.TensorType.get() else plain


class _Call(ir.ExternKernel):
    """A call of one of our ops, with its arguments in the order of the schema.

    `ExternKernel` passes all tensors before all scalars, so an optional tensor that is None would shift the arguments
    after it. This class remembers the original order.
    """

    def __init__(self, op: Any, layout: Any, operands: list[Any]) -> None:
        tensors = self.unwrap_storage([operand for operand in operands if isinstance(operand, ir.IRNode)])
        scalars = [operand for operand in operands if not isinstance(operand, ir.IRNode)]
        super().__init__(None, layout, tensors, scalars, python_kernel_name=f"torch.ops.{op}", op_overload=op)
        self.is_tensor = [isinstance(operand, ir.IRNode) for operand in operands]
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        for formal, operand in self._arguments():
            if formal.alias_info and formal.alias_info.is_write:
                self.mutation_outputs.append(ir.MutationOutput(ir.NoneLayout(device=layout.device), operand, self))

    def _arguments(self) -> list[tuple[Any, Any]]:
        tensors, scalars = iter(self.inputs), iter(self.constant_args)
        operands = (next(tensors if is_tensor else scalars) for is_tensor in self.is_tensor)
        return list(zip(self.op_overload._schema.arguments, operands, strict=True))  # type: ignore[union-attr]

    def should_allocate(self) -> bool:
        return not isinstance(self.layout, ir.NoneLayout)

    def has_side_effects(self) -> bool:
        return bool(self.mutation_outputs)

    def codegen(self, wrapper: Any) -> None:
        self.codegen_comment(wrapper)
        name = self.op_overload._opname.lstrip("_")  # type: ignore[union-attr]
        out = [self.codegen_reference()] if self.should_allocate() else []
        if V.graph.cpp_wrapper:
            self._call_c(wrapper, f"cpu_ops_{name}", out)
        else:
            operands = [*out, *(wrapper.val_to_arg_str(operand) for _, operand in self._arguments())]
            wrapper.writeline(f"torch.ops.{graph_ops()[self.op_overload]}({', '.join(operands)})")

    def _call_c(self, wrapper: Any, function: str, out: list[str]) -> None:
        types, operands = ["AtenTensorHandle" for _ in out], [f'"{ops._release()}"', *out]
        for formal, operand in self._arguments():
            types.append(_c_type(formal))
            # We pass an optional tensor as a handle that may be null. `val_to_arg_str` would pass a pointer to one.
            is_tensor = isinstance(operand, ir.IRNode)
            operands.append(
                operand.codegen_reference() if is_tensor else wrapper.val_to_arg_str(operand, formal.real_type)
            )

        root = wrapper
        while getattr(root, "parent_wrapper", None):
            root = root.parent_wrapper
        instance = f'static const CpuOpsFunction<{", ".join(types)}> {function}("{function}");'
        for declaration in (_C_FUNCTION_CLASS, instance):
            if declaration not in vars(root).setdefault("cpu_ops_declarations", set()):
                root.cpu_ops_declarations.add(declaration)
                root.header.writeline(declaration)
        wrapper.writeline(
            f"if (const char* error = {function}({', '.join(operands)})) throw std::runtime_error(error);"
        )


def _in_memory(operand: Any) -> Any:
    """Makes sure that an operand exists in memory.

    Our ops take any strides, so a tensor that exists is not copied. One still to be computed is made contiguous.
    """
    if not isinstance(operand, ir.IRNode):
        return operand
    if not isinstance(operand.data if isinstance(operand, ir.TensorBox) else operand, ir.BaseView):
        operand.realize()
        if ir.is_storage_and_layout(operand) and isinstance(operand.get_layout(), ir.FlexibleLayout):
            operand = ir.ExternKernel.require_contiguous(operand)
    return ir.ExternKernel.realize_input(operand)


def _layout(node: Any) -> Any:
    result = node.meta.get("val")
    if not node.target._schema.returns:
        return ir.NoneLayout(device=torch.device("cpu"))
    sizes = convert_shape_to_inductor(result.shape)
    order = list(reversed(range(result.dim())))
    user = only_user(node)
    swaps_heads_and_tokens = is_call(user, aten.permute.default) and user.args[1] == [0, 2, 1, 3]
    if node.target is ops.attention.default and swaps_heads_and_tokens and not strides_matter(node):
        order = [3, 1, 2, 0]  # Store each token's heads together, so that the next linear layer needs no copy.
    return ir.FixedLayout(result.device, result.dtype, sizes, ir.FlexibleLayout.stride_ordered(sizes, order))


def _lower(op: Any, when: Callable[[], bool], *args: Any, **kwargs: Any) -> Any:
    if not when():
        return lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)
    rest = [kwargs.get(formal.name, formal.default_value) for formal in op._schema.arguments[len(args) :]]
    call = _Call(op, _layout(V.graph.current_node), [_in_memory(operand) for operand in (*args, *rest)])
    return ir.TensorBox.create(call) if call.should_allocate() else None


def register(when: Callable[[], bool]) -> None:
    for op in graph_ops():
        lowering.register_lowering(op, type_promotion_kind=None)(functools.partial(_lower, op, when))
