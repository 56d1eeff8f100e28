"""The ops under PyTorch's own checks, and under the compiler."""

import pytest
import torch

import cpu_ops
from cpu_ops._ops import runner
from cpu_ops._ops.moe import pack_experts
from cpu_ops._runtime.library import FAKES, ops, schemas
from cpu_ops._testing.latent import LatentBatch
from cpu_ops._testing.recurrent import Scan, batch_of
from cpu_ops._testing.samples import PagedBatch, gguf_blocks, quantized_weight


def samples(dtype):
    x, weight, bias = (torch.randn(shape, dtype=dtype) for shape in [(2, 3, 9), (20, 9), (20,)])
    packed, epilogue = cpu_ops.pack_weight(weight)._data, (bias, 2, True, 0.5, torch.randn(2, 3, 10, dtype=dtype))
    batch = PagedBatch([(3, 20), (1, 5)], 4, 2, 8, dtype)
    batch.cache.nan_to_num_()
    query, key = torch.randn(2, 5, 4, 8, dtype=dtype).transpose(1, 2), torch.randn(2, 2, 7, 8, dtype=dtype)
    codes = quantized_weight(20, 9, bits=4, zero_points=True)
    codes = (codes["values"], codes["scales"], codes["zero_points"], 4, 9, 2, 0.05, 3)
    blocks = (gguf_blocks(20, 9, "NVFP4"), torch.rand(20), "NVFP4", 9, True)
    latent = LatentBatch([(3, 20), (1, 5)], 4, 16, 8, dtype)
    latent.cache.nan_to_num_()
    requests, rates = batch_of([3, 1], [0, 4], [1, 0]).arguments(), (torch.randn(4), -torch.rand(4))
    mamba, delta = (Scan(rule, 4, 2, 6, 5, dtype).tokens(4) for rule in ("mamba2", "gated_delta_rule"))
    a, b, adapters = torch.randn(2, 4, 9, dtype=dtype), torch.randn(2, 7, 4, dtype=dtype), torch.tensor([1, -1, 0, 0])
    written, turn = (batch.keys[0], batch.values[0], batch.cache, batch.slots[0]), torch.randn(20, 4)
    experts = pack_experts(a).weight._data, pack_experts(torch.randn(2, 9, 2, dtype=dtype)).weight._data, None, None
    return {
        "_moe": [(x[0], torch.tensor([[0], [1], [1]]), torch.rand(3, 1), *experts, 2, 2, 2)],
        "_expert_linear": [(x[0], torch.tensor([[0, 1], [1, -1], [1, 0]]), experts[0], None, 2, 4)],
        "_save_drafts": [(torch.zeros(3, 9, dtype=dtype), weight[:4], requests[1], torch.tensor([2, 0]).int())],
        "_route": [(x[0], torch.rand(9), 2, True, 3, 2, True, 2.5)],
        "_top_k": [(x, 4)],
        "_note_read_rows": [(requests[1], 4, torch.tensor([2, 3]), torch.tensor([0, 1, 2]).int())],
        "_rotary_write": [(torch.randn(20, 4, 8, dtype=dtype), *written, turn.cos(), turn.sin())],
        "_latent_attention": [(*latent.arguments(), 8, 0.3)],
        "_batched_linear": [(x, pack_experts(a).weight._data, 4)],
        "_causal_conv": [(weight[:4], x[0], x[1, 0], True, torch.randn(2, 18, dtype=dtype), *requests)],
        "_mamba2": [(*mamba.values(), *rates, torch.randn(4), torch.randn(2, 120), *requests)],
        "_gated_delta_rule": [(*list(delta.values())[:4], *rates, delta["beta"], torch.randn(2, 120), *requests)],
        "_add_lora": [(torch.randn(3, 10, dtype=dtype), x[0], a, b, adapters, 2)],
        "_all_reduce": [(x, torch.zeros(4096, dtype=torch.uint8), torch.tensor([0, 1, -1], dtype=torch.int32))],
        "gguf_linear": [(x, *blocks), (x, *blocks, *epilogue)],
        "gguf_rows": [(blocks[0], *blocks[2:4], dtype)],
        "_layer_norm": [(x, weight[0], weight[1], 1e-5), (x.transpose(0, 1), weight[0], None, 0.5)],
        "_pack_gguf": [blocks],
        "_quantize_weight": [(weight, "ROT4", True)],
        "quantized_linear": [(x, *codes), (x, *codes, *epilogue)],
        "_pack_quantized": [codes],
        "linear": [(x, weight), (x.transpose(0, 1), weight), (x, weight, *epilogue)],
        "_linear": [(x, packed, 20), (x, packed, 20, *epilogue), (x, ops._pack_quantized(*codes), 20, *epilogue)],
        "_pack_weight": [(weight,)],
        "_unpack_rows": [(packed, torch.tensor([19, 0, 0]), 9, dtype)],
        "write_kv_cache": [written],
        "paged_attention": [batch.arguments(), (*batch.arguments(), 0.3, False, 4, 2.0, torch.rand(4), torch.rand(4))],
        "attention": [(query, query, query), (query, key, key, torch.rand(5, 7) > 0.5, True, 0.3, True)],
    }


@pytest.mark.parametrize("name", samples(torch.float32))
def test_opcheck(name, dtype):
    for arguments in samples(dtype)[name]:
        assert set(torch.library.opcheck(getattr(ops, name).default, arguments).values()) == {"SUCCESS"}


def test_every_op_that_can_be_traced_has_samples():
    """The ops of the other providers and of vLLM's runner are checked in their own tests."""
    public = {name for name in schemas() if name[0] != "_"}
    traced = {name for name in FAKES if not name.startswith(("_triton", "_zentorch")) and name not in runner.NAMES}
    assert public | traced == samples(torch.float32).keys()


@pytest.fixture
def compile_once():
    torch._dynamo.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield torch.compile(fullgraph=True, dynamic=True)


@pytest.mark.native
def test_linear_compiles_once_for_all_lengths(dtype, compile_once):
    weight, bias = torch.randn(40, 33, dtype=dtype), torch.randn(40, dtype=dtype)
    packed = cpu_ops.pack_weight(weight)

    def layers(x):
        gated = cpu_ops.linear(x, packed, bias, activation="silu", gated=True)
        repacked = cpu_ops.pack_weight(weight)
        return gated, cpu_ops.linear(x, weight, residual=cpu_ops.linear(x, repacked), out_scale=0.5), repacked.unpack()

    compiled = compile_once(layers)
    for rows in (2, 7, 130):
        x = torch.randn(rows, 33, dtype=dtype)
        assert all(map(torch.equal, compiled(x), layers(x)))


@pytest.mark.native
def test_attention_compiles_once_for_all_batches(dtype, compile_once):
    def step(key, value, slots, query, blocks, *metadata):
        cache = cpu_ops.allocate_kv_cache(blocks.shape[0], 16, 2, 24, dtype)
        cpu_ops.write_kv_cache(key, value, cache, slots)
        dense = cpu_ops.attention(*(x.transpose(0, 1) for x in (query, key, value)), is_causal=True, enable_gqa=True)
        return cpu_ops.paged_attention(query, cache, *metadata, sliding_window=30), dense, cpu_ops.active_isa()

    compiled = compile_once(step)
    for lengths in ([(7, 50), (1, 9), (3, 3)], [(20, 20), (1, 100), (1, 1), (2, 40), (1, 7)]):
        batch = PagedBatch(lengths, 10, 2, 24, dtype)
        arguments = (torch.cat(batch.keys), torch.cat(batch.values), torch.cat(batch.slots), *batch.arguments())
        paged, dense, isa = compiled(*arguments)
        assert torch.equal(paged, batch.run(sliding_window=30))
        assert torch.equal(dense, step(*arguments)[1])
        assert isa == cpu_ops.active_isa()


@pytest.mark.native
def test_a_compiled_write_changes_the_cache_in_place(compile_once):
    batch = PagedBatch([(1, 20)], 2, 2, 8, torch.float32)
    expected = batch.run()
    batch.cache.zero_()
    compile_once(cpu_ops.write_kv_cache)(batch.keys[0], batch.values[0], batch.cache, batch.slots[0])
    assert torch.equal(batch.run(), expected)
