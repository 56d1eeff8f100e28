"""The back end, with code generation: lowerings, options, caches and AOTInductor."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code

import cpu_ops
import inductor_lowerings
from cpu_ops import _cache_key
from cpu_ops._runtime.library import ops, use_isa
from cpu_ops._testing.samples import PagedBatch
from tests.inductor_lowerings.tools import DecoderLayer, assert_close, generated

both_wrappers = pytest.mark.parametrize("cpp_wrapper", [False, True], ids=["python", "cpp"])


def python(script, *arguments, **env):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


@both_wrappers
def test_a_decoder_layer_is_only_our_calls_on_reused_buffers(cpp_wrapper):
    layers = cpu_ops.prepack(torch.nn.Sequential(*(DecoderLayer() for _ in range(3))))
    code = generated(layers, torch.randn(2, 7, 64), cpp_wrapper=cpp_wrapper)
    linear, attention = (
        ("= cpu_ops_linear(", "= cpu_ops_attention(") if cpp_wrapper else ("_linear_out", "_attention_out")
    )
    assert (code.count(linear), code.count(attention)) == (18, 3)
    assert "cpp_fused" not in code
    assert 0 < code.count("aoti_torch_empty_strided(" if cpp_wrapper else "= empty_strided_cpu(") < 18


@both_wrappers
def test_cache_ops_keep_their_order_and_their_optional_arguments(cpp_wrapper):
    batch, sinks = PagedBatch([(3, 20)], 4, 2, 8, torch.float32), torch.randn(4)
    table = cpu_ops.pack_weight(torch.randn(9, 8))

    def step(cache, key):
        cpu_ops.write_kv_cache(key, key * 2, cache, batch.slots[0])
        first = cpu_ops.paged_attention(batch.query, cache, *batch.arguments()[2:], sliding_window=5, sinks=sinks)
        cpu_ops.write_kv_cache(key + 1, key, cache, batch.slots[0])
        second = cpu_ops.paged_attention(first, cache, *batch.arguments()[2:], scale=0.5, causal=False, softcap=2.0)
        return second + table._rows(torch.tensor([8, 0, 3, 3]))

    code = generated(step, batch.cache, batch.keys[0], cpp_wrapper=cpp_wrapper)
    assert ("cpu_ops_write_kv_cache(" in code) == cpp_wrapper


def test_an_error_in_a_direct_call_keeps_its_text():
    batch = PagedBatch([(1, 5)], 2, 2, 8, torch.float32)
    batch.block_table[0, 0] = 77
    with pytest.raises(RuntimeError, match=r"block_table\[0, 0\] is 77"):
        torch.compile(cpu_ops.paged_attention, backend="cpu_ops", options={"cpp_wrapper": True})(*batch.arguments())


@both_wrappers
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compilation_serves_every_length(cpp_wrapper):
    layer = cpu_ops.prepack(DecoderLayer(scale=0.22).bfloat16())
    compiled = torch.compile(layer, backend="cpu_ops", dynamic=True, options={"cpp_wrapper": cpp_wrapper})
    for shape in ((3, 7, 64), (2, 130, 64), (5, 2, 64)):
        x = torch.randn(shape, dtype=torch.bfloat16)
        assert_close(compiled(x), layer(x))


@pytest.mark.parametrize("prepare", [lambda layer: layer, cpu_ops.prepack], ids=["plain", "prepacked"])
def test_a_weight_update_is_seen(prepare):
    layer, x = prepare(torch.nn.Linear(24, 40)), torch.randn(3, 24)
    compiled = torch.compile(layer, backend="cpu_ops")
    compiled(x)
    layer.load_state_dict((other := torch.nn.Linear(24, 40)).state_dict())
    assert_close(compiled(x), other(x))
    layer.bfloat16()
    assert_close(compiled(x.bfloat16()), other.bfloat16()(x.bfloat16()))


@config.patch(freezing=True)
def test_frozen_weights_are_packed_once_and_never_come_from_the_cache():
    x = torch.randn(2, 7, 64)
    for _ in range(2):
        torch._dynamo.reset()
        counters.clear()
        layer = DecoderLayer()
        compiled = torch.compile(layer, backend="cpu_ops")
        assert_close(compiled(x), layer(x))
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    with torch.profiler.profile() as profile:
        compiled(x)
    assert [event.name for event in profile.events()].count("cpu_ops::_linear_out") == 4
    assert not [event for event in profile.events() if "pack" in event.name or "cat" in event.name]


def test_a_graph_that_needs_gradients_is_left_to_inductor():
    layer, x = torch.nn.Linear(24, 40), torch.randn(3, 24)
    with torch.enable_grad():
        compiled = torch.compile(layer, backend="cpu_ops")
        _, codes = run_and_get_code(lambda: compiled(x).sum().backward())
    assert "cpu_ops" not in "".join(codes)
    assert_close(layer.weight.grad, x.sum(0).expand(40, 24))


def test_another_device_is_left_to_inductor():
    x = torch.empty(3, 24, device="meta")
    assert torch.compile(F.linear, backend="cpu_ops")(x, x).is_meta


class Recorder(CustomGraphPass):
    def __init__(self):
        self.saw = []

    def __call__(self, graph):
        self.saw += [node.target for node in graph.nodes]

    def uuid(self):
        return None


def test_the_users_passes_and_options_are_kept():
    x, as_option, as_config = torch.randn(3, 24), Recorder(), Recorder()
    assert "_linear_out" in generated(F.linear, x, x, joint_custom_post_pass=as_option)
    torch._dynamo.reset()
    with config.patch(joint_custom_post_pass=as_config):
        assert_close(torch.compile(F.linear, backend="cpu_ops", mode="max-autotune")(x, x), F.linear(x, x))
    assert torch.ops.aten.mm.default in set(as_option.saw) & set(as_config.saw)
    with pytest.raises(RuntimeError, match="Unexpected optimization option nonsense"):
        torch.compile(F.linear, backend="cpu_ops", options={"nonsense": 1})(x, x)


def test_enable_and_disable_switch_the_stock_back_end():
    def uses_ours():
        torch._dynamo.reset()
        code = run_and_get_code(torch.compile(lambda x: (x @ x.T, cpu_ops.linear(x, x))), torch.randn(3, 24))[1][0]
        assert ("extern_kernels.mm" in code) != ("_linear_out" in code)
        return "_linear_out" in code

    with config.patch(joint_custom_post_pass=(theirs := Recorder())):
        inductor_lowerings.enable()
        inductor_lowerings.enable()
        assert uses_ours()
        assert len(config.joint_custom_post_pass) == 2
        inductor_lowerings.disable()
        assert not uses_ours()
        assert config.joint_custom_post_pass is theirs


def test_the_passes_need_no_cpp_back_end():
    assert "_linear_out" in generated(DecoderLayer(), torch.randn(2, 7, 64), cpu_backend="triton")


def test_the_cache_hits_until_isa_provider_or_version_changes(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def hits():
        torch._dynamo.reset()
        counters.clear()
        torch.compile(F.linear, backend="cpu_ops")(torch.ones(3, 24), torch.ones(5, 24))
        return counters["inductor"]["fxgraph_cache_hit"]

    assert [hits(), hits()] == [0, 1]
    if cpu_ops.active_isa() != "portable":
        with use_isa("portable"):
            assert hits() == 0
    for change in (
        lambda patch: patch.setattr(_cache_key._providers, "for_packing", lambda dtype: "zentorch"),
        lambda patch: patch.setattr(_cache_key, "_python_digest", lambda: "next"),
        lambda patch: patch.setattr(ops, "_release", lambda: "next"),
    ):
        with monkeypatch.context() as patch:
            change(patch)
            assert hits() == 0
    assert hits() == 1


SHARES_A_CACHE = """
import sys, torch, cpu_ops
from torch._dynamo.utils import counters
torch.seed()
torch.set_num_threads(int(sys.argv[1]))
layer, x = torch.nn.Linear(512, 512), torch.randn(9, 512)
with torch.no_grad():
    expected = layer(x)
    torch.testing.assert_close(torch.compile(cpu_ops.prepack(layer), backend="cpu_ops")(x), expected)
print(counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.slow
def test_processes_with_other_weights_threads_and_isas_may_share_a_cache(tmp_path):
    def hits(threads, isa=""):
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "CPU_OPS_ISA": isa}
        return int(subprocess.check_output([sys.executable, "-c", SHARES_A_CACHE, str(threads)], env=env))

    assert [hits(2), hits(2), hits(3), hits(2, "portable")] == [0, 1, 0, int(cpu_ops.active_isa() == "portable")]


@config.patch(freezing=True)
def test_an_aotinductor_package_runs_in_a_fresh_process_and_refuses_another_isa(tmp_path):
    layer, x = cpu_ops.prepack(DecoderLayer()), torch.randn(2, 7, 64)
    program = torch.export.export(layer, (x,), dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}])
    inductor_lowerings.enable()
    try:
        package = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "layer.pt2"))
    finally:
        inductor_lowerings.disable()
    x = torch.randn(2, 20, 64)
    torch.save((x, layer(x)), tmp_path / "io.pt")
    script = """
import sys, torch, cpu_ops, torch._inductor.codecache
x, expected = torch.load(sys.argv[2])
model = torch._inductor.aoti_load_package(sys.argv[1])
with torch.profiler.profile() as profile:
    torch.testing.assert_close(model(x), expected)
print(sorted(event.name for event in profile.events() if event.name.startswith("cpu_ops")), flush=True)
torch.ops.cpu_ops._select_isa("portable")
model(x)
"""
    result = python(script, package, tmp_path / "io.pt")
    assert result.stdout.strip() == str(["cpu_ops::_linear"] * 4 + ["cpu_ops::attention"]), result.stderr
    assert cpu_ops.active_isa() == "portable" or "but the active ISA is portable" in result.stderr


def test_code_of_another_release_is_refused(monkeypatch):
    monkeypatch.setattr(ops, "_release", lambda: "0123")
    with pytest.raises(RuntimeError, match=r"made by cpu-ops 0123, but \w+ is installed; compile it again"):
        torch.compile(F.linear, backend="cpu_ops", options={"cpp_wrapper": True})(torch.ones(3, 4), torch.ones(5, 4))
