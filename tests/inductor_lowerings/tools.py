"""Ways to look at what the passes made."""

import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.compile_fx import compile_fx
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.utils import run_and_get_code

from inductor_lowerings._backend import compile_graph, with_our_pass
from inductor_lowerings._fx.linear import Linear, is_linear

_MOVES_NO_DATA = {"reshape", "view", "permute", "slice", "expand", "unsqueeze", "split", "sym_size", "getitem"}


def describe(graph):
    """A line for each op of ours, and one for each run of other arithmetic between them."""
    lines, others = [], []
    for node in graph.nodes:
        name = getattr(node.target, "_opname", getattr(node.target, "__name__", ""))
        if name.startswith("auto_functionalized") and node.args[0]._opname != "write_kv_cache":
            name = node.args[0]._opname.removeprefix("_")
        if getattr(node.target, "namespace", None) != "cpu_ops":
            others += [name] if node.op == "call_function" and name not in _MOVES_NO_DATA else []
            continue
        if is_linear(node):
            linear = Linear.of(node)
            kind = "plain" if linear.out_features == -1 else f"packed {linear.out_features}"
            name = f"{' + '.join(linear.parts())} ({kind}{', two weights' if linear.up else ''})"
            name += "" if linear.provider == "native" else f" on {linear.provider}"
        elif name == "attention":
            query, key, _, mask = (x and x.meta["val"] for x in node.args[:4])
            name += f" ({query.shape[1]}/{key.shape[1]} heads, mask {None if mask is None else mask.dtype})"
        lines += [*([_others(others)] if others else []), name]
        others = []
    return "\n".join([*lines, *([_others(others)] if others else [])])


def _others(names):
    return "stock: " + " ".join(sorted(set(names) - {"convert_element_type"} or names))


def assert_close(actual, expected):
    """A fused op skips roundings, so only the whole is compared, relative to its size."""
    for ours, theirs in zip(*map(torch.utils._pytree.tree_leaves, (actual, expected)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        tolerance = max(1e-5, 2 * torch.finfo(ours.dtype).eps)
        assert (ours.double() - theirs.double()).norm() <= tolerance * theirs.double().norm()


def fused(function, *inputs, dynamic=False, **options):
    """Runs all graph passes but generates no code, checks the result against eager, and describes the graph."""
    graphs = []

    def interpret(graph, *_, **__):
        view_to_reshape(graph)
        graph.recompile()
        graphs.append(describe(graph.graph))

        def run(arguments):
            return graph(*arguments)

        run._boxed_call = True
        return run

    def backend(graph, examples):
        return compile_fx(graph, examples, inner_compile=interpret, config_patches=with_our_pass(options))

    torch._dynamo.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        actual = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)(*inputs)
    assert_close(actual, function(*inputs))
    [description] = graphs
    return description


def generated(function, *inputs, **options):
    """Compiles in full, checks the result against eager, and returns the code that runs."""
    compiled = torch.compile(function, backend=compile_graph, fullgraph=True, options=options)
    actual, [code] = run_and_get_code(compiled, *inputs)
    assert_close(actual, function(*inputs))
    return code


class DecoderLayer(nn.Module):
    """As in Llama, without positions. A residual scale makes it Granite."""

    def __init__(self, scale=None):
        super().__init__()
        self.scale = scale
        self.norms = nn.ModuleList(nn.RMSNorm(64, 1e-5) for _ in range(2))
        for norm in self.norms:
            nn.init.uniform_(norm.weight, 0.5, 1.5)
        self.q, self.k, self.v, self.o = (nn.Linear(64, width, bias=width == 32) for width in (64, 32, 32, 64))
        self.gate, self.up, self.down = (nn.Linear(*shape, bias=False) for shape in ((64, 88), (64, 88), (88, 64)))

    def add(self, x, branch):
        return x + (branch if self.scale is None else branch * self.scale)

    def forward(self, x):
        batch, length, _ = x.shape
        normed = self.norms[0](x)
        q, k, v = (layer(normed).view(batch, length, -1, 16).transpose(1, 2) for layer in (self.q, self.k, self.v))
        k, v = (y[:, :, None].expand(batch, 2, 2, length, 16).reshape(batch, 4, length, 16) for y in (k, v))
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = self.add(x, self.o(heads.transpose(1, 2).reshape(batch, length, 64)))
        normed = self.norms[1](x)
        return self.add(x, self.down(F.silu(self.gate(normed)) * self.up(normed)))
