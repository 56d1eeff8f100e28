"""Whatever is done to a prepacked layer gives the plain layer's result, or an error that says how to undo `prepack`.

Each case runs on a plain layer and on its prepacked twin. The cases run in a child process, since a failure may be a
crash: `python -m tests.prepack.test_twin GROUP` prints each case before it runs.
"""

import copy
import inspect
import io
import pickle
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils import dlpack
from torch.utils.flop_counter import FlopCounterMode

import cpu_ops

N, K = 48, 32


def x(*shape):
    return torch.linspace(-1, 1, torch.Size(shape or (3, K)).numel()).view(shape or (3, K))


# The argument lists that each method is tried with. Those that the plain tensor refuses are skipped.
ARGUMENTS = [
    lambda: (),
    lambda: (0,),
    lambda: (2,),
    lambda: (0, 1),
    lambda: (1, 0, 4),
    lambda: (-1,),
    lambda: (torch.float16,),
    lambda: (x(N, K),),
    lambda: (x(K, 5),),
    lambda: (x(N, K), x(N, K)),
    lambda: (x(N, 4), x(4, K)),
    lambda: (x(N, K) > 0, 2.0),
    lambda: (0, torch.tensor([5, 1])),
    lambda: (0, torch.tensor([5, 1]), x(2, K)),
    lambda: ((4, 4), (K, 2)),
    lambda: (lambda value: value + 1,),
    lambda: (x(N, K), lambda a, b: a + b),
]

# Their results describe the object itself, or are uninitialised memory.
NOT_VALUES = {
    *("__class__", "__dict__", "__dir__", "__doc__", "__hash__", "__module__", "__sizeof__", "__weakref__"),
    *("__repr__", "__str__", "__format__", "__reduce__", "__reduce_ex__", "__getstate__", "__annotations__"),
    *("data_ptr", "const_data_ptr", "new", "new_empty", "new_empty_strided"),
}


def tensor_cases():
    for name in dir(torch.Tensor):
        if (name.startswith("_") and not name.endswith("__")) or name in ("__init__", "__new__", "__class__"):
            continue
        keep = (lambda result: None) if name in NOT_VALUES else (lambda result: result)
        if inspect.isdatadescriptor(inspect.getattr_static(torch.Tensor, name)):
            yield name, lambda m, name=name, keep=keep: keep(getattr(m.weight, name))
            continue
        for i, make in enumerate(ARGUMENTS):
            yield f"{name} {i}", lambda m, name=name, keep=keep, make=make: keep(getattr(m.weight, name)(*make()))


def write_through(case):
    """Runs the layer, and then writes to what the case returned. That changes the layer if it is an alias."""

    def run(m):
        result = case(m)
        m(x())
        result = result[0] if isinstance(result, tuple | list) and result else result
        if isinstance(result, torch.Tensor | np.ndarray):
            result[...] = 1

    return run


def alias_cases():
    return ((name, write_through(case)) for name, case in tensor_cases())


def module_cases():
    arguments = [(), (torch.bfloat16,), (torch.float64,), ("cpu",), ("weight",), (False,), (x(),)]
    for name in dir(nn.Linear):
        if not name.startswith("_") and name not in ("compile", "to_empty"):
            for given in arguments:
                yield f"{name}{given}"[:40], lambda m, name=name, given=given: getattr(m, name)(*given)


def restore_data(m):
    kept = m.weight.data
    m.weight.data = torch.zeros(N, K)
    zeroed = m(x())
    m.weight.data = kept
    return zeroed


def write_later(get, write):
    """Takes an alias, and writes to it twice, with a call of the layer before each write."""

    def run(m):
        alias, outputs = get(m), []
        for _ in range(2):
            outputs.append(m(x()))
            write(alias)
        return outputs

    return run


def write_through_dlpack(m):
    state = m.state_dict()
    return write_later(lambda _: torch.from_dlpack(state["weight"]), torch.Tensor.neg_)(m), state


def deep_copied_tag(tensor):
    tensor.tag = 3
    return getattr(copy.deepcopy(tensor), "tag", None)


def assign(m):
    m.weight.data = (other := x(N, K))
    return other


def read_later(m):
    aliases = m.weight[3], m.state_dict()["weight"], m.weight.data
    m.weight.mul_(2)
    m(x())
    return aliases


def under_autocast(weight, bias, given, autocast=torch.bfloat16):
    def run(m):
        m.to(weight).bias.data = m.bias.to(bias)
        with torch.autocast("cpu", autocast):
            return m(x().to(given))

    return run


def with_bias(*shape):
    return lambda m: F.linear(x(), m.weight, torch.full(shape, 0.5))


def flops(m):
    with FlopCounterMode(display=False) as counter:
        m(x())
    return counter.get_total_flops()


def safetensors_round_trip(tensors):
    safetensors = pytest.importorskip("safetensors.torch")
    return safetensors.load(safetensors.save(tensors))


def torch_round_trip(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def train(m):
    optimizer = torch.optim.AdamW(m.requires_grad_().parameters(), foreach=True)
    with torch.enable_grad():
        for _ in range(2):
            m(x()).square().sum().backward()
            optimizer.step()
    return m.weight.grad


def dual(m):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.unpack_dual(m(torch.autograd.forward_ad.make_dual(x(), x().cos()))).tangent


def in_inference_mode(case):
    return torch.inference_mode()(lambda m: case(m))


class Logged(torch.Tensor):
    """Any subclass with a `__torch_function__`."""


PROGRAMS = {
    "from_dlpack": lambda m: torch.from_dlpack(m.weight).sum(),
    "to_dlpack": lambda m: torch.from_dlpack(dlpack.to_dlpack(m.weight)).sum(),
    "numpy from_dlpack": lambda m: np.from_dlpack(m.weight),
    "asarray": lambda m: (np.asarray(m.weight), torch.asarray(m.weight), torch.tensor(m.weight)),
    "restore data": restore_data,
    "read later": read_later,
    "write to a row": write_later(lambda m: m.weight.data[6], lambda row: row.add_(1)),
    "write to state": write_later(lambda m: m.state_dict()["weight"], lambda value: value.add_(1)),
    "write to state's data": write_later(lambda m: m.state_dict()["weight"], lambda value: value.data.add_(1)),
    "write to state's array": write_later(lambda m: m.state_dict()["weight"].numpy(), lambda a: np.add(a, 1, out=a)),
    "write to dlpack": write_later(lambda m: torch.from_dlpack(m.weight), lambda value: value.add_(1)),
    "write to state's dlpack": write_through_dlpack,
    "write to assigned": write_later(assign, lambda value: value.add_(1)),
    "write to a shallow copy": write_later(lambda m: copy.copy(m.weight), lambda value: value.add_(1)),
    "write to a new parameter": write_later(lambda m: nn.Parameter(m.weight), lambda value: value.add_(1)),
    "assign another shape": lambda m: setattr(m.weight, "data", x(N, K + 1)) or m(x(3, K + 1)),
    "assign a transpose": lambda m: setattr(m.weight, "data", x(K, N).T) or m.weight.reshape(-1),
    "assign nothing": lambda m: setattr(m.weight, "data", torch.empty(0)),
    "assign to a plain parameter": lambda m: setattr(p := nn.Parameter(x(N, K)), "data", m.weight.data) or p + 1,
    "set another tensor to it": lambda m: torch.empty(0).set_(m.weight) + 1,
    "set another tensor to its storage": lambda m: torch.empty(0).set_(m.weight.untyped_storage()) + 1,
    "read its storage": lambda m: m.weight.untyped_storage().tolist(),
    "copy its storage": lambda m: m.weight.untyped_storage().clone(),
    "fill its storage": lambda m: m.weight.untyped_storage().fill_(0),
    "share its storage": lambda m: m.weight.untyped_storage().share_memory_(),
    "resize its storage": lambda m: m.weight.untyped_storage().resize_(N * K * 8).nbytes(),
    "out": lambda m: torch.mul(x(N, K), 2, out=m.weight),
    "to a subclass": lambda m: m.weight.as_subclass(Logged) + 1,
    "a subclass as input": lambda m: type(m(x().as_subclass(Logged))).__name__,
    "jvp": lambda m: torch.func.jvp(m, (x(),), (x().cos(),)),
    "dual": dual,
    "jacfwd": lambda m: torch.func.jacfwd(m)(x()[0]),
    "jacrev": lambda m: torch.func.jacrev(m)(x()[0]),
    "vmap": lambda m: torch.vmap(m)(x()),
    "functional_call": lambda m: torch.func.functional_call(m, {k: v * 2 for k, v in m.named_parameters()}, x()),
    "stack_module_state": lambda m: torch.func.stack_module_state([m, m])[0],
    "jit.trace": lambda m: torch.jit.trace(m, x())(x(5, K)),
    "jit.script": lambda m: torch.jit.script(m)(x()),
    "fx": lambda m: torch.fx.symbolic_trace(m)(x()),
    "autocast with a float32 bias": under_autocast(torch.bfloat16, torch.float32, torch.float32),
    "autocast with a bfloat16 bias": under_autocast(torch.float32, torch.bfloat16, torch.float16),
    "autocast of float16": under_autocast(torch.float16, torch.float16, torch.float32),
    "autocast to float16": under_autocast(torch.bfloat16, torch.float32, torch.float32, torch.float16),
    "a bias of [1, N]": with_bias(1, N),
    "a bias of [M, N]": with_bias(3, N),
    "a bias of [1]": with_bias(1),
    "a bias of []": with_bias(),
    "keywords": lambda m: F.linear(input=x(), weight=m.weight, bias=m.bias),
    "sparse input": lambda m: m(x().to_sparse()),
    "CSR input": lambda m: m(x().to_sparse_csr()),
    "mkldnn input": lambda m: m(x().to_mkldnn()),
    "nested input": lambda m: m(torch.nested.nested_tensor([x(), x(2, K)])).unbind(),
    "jagged input": lambda m: m(torch.nested.nested_tensor([x(), x(2, K)], layout=torch.jagged)).unbind(),
    "embedding with max_norm": lambda m: F.embedding(torch.tensor([[4, 1]]), m.weight, max_norm=0.1),
    "embedding_bag": lambda m: F.embedding_bag(torch.tensor([[4, 1]]), m.weight),
    "our own ops": lambda m: (cpu_ops.linear(x(), m.weight), cpu_ops.pack_weight(m.weight).unpack()),
    "flops": flops,
    "safetensors of half": lambda m: safetensors_round_trip({"weight": m.weight.half()}),
    "safetensors of state": lambda m: safetensors_round_trip(m.state_dict()),
    "safetensors of parameters": lambda m: safetensors_round_trip(dict(m.named_parameters())),
    "torch.save": lambda m: torch_round_trip([m, m.weight, m.weight.data, m.weight[3], m.state_dict(keep_vars=True)]),
    "pickle": lambda m: pickle.loads(pickle.dumps(m))(x()),
    "attributes": lambda m: setattr(m.weight, "tag", 3) or torch_round_trip(m.double().weight).tag,
    "attributes of a deep copy": lambda m: [deep_copied_tag(tensor) for tensor in (m.weight, m.weight.data)],
    "there and back": lambda m: m.half().double().float(),
    "to meta": lambda m: m.to("meta").to_empty(device="cpu").load_state_dict(nn.Linear(K, N).state_dict()),
    "convert beside a view": lambda m: (m.weight[0], m.bfloat16()),
    "undo": lambda m: m.load_state_dict(m.state_dict(), assign=True) and type(m.weight).__name__,
    "vector": lambda m: nn.utils.vector_to_parameters(x(N * K + N), m.parameters()),
    "prune": lambda m: prune.remove(prune.l1_unstructured(m, "weight", 0.5), "weight"),
    "weight_norm": lambda m: parametrizations.weight_norm(m)(x()),
    "spectral_norm": lambda m: parametrizations.spectral_norm(m)(x()),
    "train": train,
    **{
        f"init.{name}": lambda m, name=name: getattr(nn.init, name)(m.weight)
        for name in ("orthogonal_", "eye_", "trunc_normal_", "xavier_uniform_", "kaiming_normal_", "zeros_")
    },
    "init.sparse_": lambda m: nn.init.sparse_(m.weight, 0.5),
}


def compiled(function, **options):
    def run(m):
        torch._dynamo.reset()
        return torch.compile(function, backend="aot_eager", **options)(m, x())

    return run


def compiled_around_writes(m):
    torch._dynamo.reset()
    function = torch.compile(m, backend="aot_eager", fullgraph=True)
    outputs, state = [function(x())], m.state_dict()
    for write in (lambda: None, lambda: state["weight"].mul_(2), lambda: state["weight"].data.add_(1), state.clear):
        write()
        outputs.append(function(x()))
    return outputs


@torch.compiler.nested_compile_region
def region(m, x):
    return m(x)


COMPILED = {
    "around writes": compiled_around_writes,
    "a write": compiled(lambda m, x: (m(x), m.weight.mul_(2), m(x))[::2]),
    "a write beside an alias": lambda m: (m.state_dict(), compiled(lambda m, x: m.weight.mul_(2).sum())(m)),
    "a write to data": compiled(lambda m, x: (m(x), m.weight.data.add_(1), m(x))[::2]),
    "a write to an alias": compiled(lambda m, x: (m(x), m.weight.detach().add_(1), m(x))[::2]),
    "a returned view": compiled(lambda m, x: m.weight.T),
    "a returned alias": write_through(compiled(lambda m, x: m.weight.detach())),
    "other ops": compiled(lambda m, x: (x @ m.weight.T, m.weight.half(), F.linear(x, m.weight.data)), fullgraph=True),
    "a bias of [1, N]": compiled(lambda m, x: F.linear(x, m.weight, m.bias[None]), fullgraph=True),
    "cond": compiled(lambda m, x: torch.cond(x.sum() > -1, lambda x: m(x), lambda x: -m(x), (x,)), fullgraph=True),
    "nested region": compiled(lambda m, x: region(m, x), fullgraph=True),
    "dual": compiled(lambda m, x: dual(m)),
    "jvp": compiled(lambda m, x: torch.func.jvp(m, (x,), (x.cos(),))),
}

GROUPS = {
    "tensor": tensor_cases,
    "aliases": alias_cases,
    "module": module_cases,
    "programs": PROGRAMS.items,
    "inference": lambda: ((name, in_inference_mode(case)) for name, case in [*PROGRAMS.items(), *module_cases()]),
    "compiled": COMPILED.items,
}


# The fewest cases that each group must run, so that a mistake in them cannot pass for success.
AT_LEAST = {"tensor": 1500, "aliases": 1500, "module": 90, "programs": 75, "inference": 160, "compiled": len(COMPILED)}

# Only these may be refused. They change the weight's shape in place, or reach for its own storage.
REFUSED = {
    *("as_strided_", "resize_", "resize_as_", "set_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"),
    *("to_dlpack", "assign to a plain parameter", "set another tensor to its storage", "safetensors of parameters"),
    *(f"{verb} its storage" for verb in ("read", "copy", "fill", "share", "resize")),
}


def values(result):
    """A result in a form that `assert_same` can compare."""
    if isinstance(result, nn.Module):
        return values(result.state_dict())
    if isinstance(result, dict):
        return values(sorted(result.items(), key=lambda item: item[0]))
    if isinstance(result, np.ndarray):
        return torch.tensor(result)
    if isinstance(result, torch.Tensor):
        return result.dequantize() if result.is_quantized else result.detach().to_dense().clone()
    if isinstance(result, torch.UntypedStorage):
        return result.nbytes()
    if isinstance(result, tuple | list) or inspect.isgenerator(result):
        return [values(item) for item in result]
    return result if isinstance(result, bool | int | float | str | torch.dtype | None) else type(result).__name__


def assert_same(actual, expected):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        tolerance = {"atol": 0.02, "rtol": 0.02} if expected.itemsize == 2 else {"atol": 1e-4, "rtol": 1e-4}
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerance)
    else:
        assert actual == expected, f"{actual} is not {expected}"


def outcome(case, prepare):
    """What the case returns, and then what the layer holds and computes."""
    torch.manual_seed(0)
    layer = prepare(nn.Linear(K, N).requires_grad_(False))
    result = values(case(layer))
    weight = layer.weight
    runs = weight.shape == (N, K) and weight.is_floating_point() and weight.dtype == layer.bias.dtype
    return [result, values(weight), values(layer(x().to(weight.dtype))) if runs else None]


def sweep(group):
    """Prints a line for each case that the plain layer takes: `same`, `refused` or `WRONG`."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for name, case in GROUPS[group]():
        try:
            expected = outcome(case, lambda layer: layer)
        except Exception:
            if group in ("programs", "compiled"):  # These are written to be valid.
                raise
            continue
        print(name, end=": ", flush=True)
        try:
            assert_same(outcome(case, cpu_ops.prepack), expected)
            print("same")
        except Exception as error:
            print("refused" if "to undo cpu_ops.prepack" in str(error) else f"WRONG {error!r:.300}")


@pytest.mark.native
@pytest.mark.parametrize("group", GROUPS)
def test_it_gives_the_plain_result_or_says_how_to_undo(group):
    child = subprocess.run([sys.executable, __file__, group], capture_output=True, text=True)
    assert child.returncode == 0, child.stdout[-200:] + child.stderr
    verdicts = dict(line.split(": ", 1) for line in child.stdout.splitlines())
    assert {name: verdict for name, verdict in verdicts.items() if verdict not in ("same", "refused")} == {}
    assert {name.rstrip(" 0123456789") for name, verdict in verdicts.items() if verdict == "refused"} <= REFUSED
    assert len(verdicts) >= AT_LEAST[group]


if __name__ == "__main__":
    sweep(sys.argv[1])
