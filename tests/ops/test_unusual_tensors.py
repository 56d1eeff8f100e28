"""Tensors whose memory is not what their shape suggests give the right result or an error, never a crash."""

import subprocess
import sys

import pytest
import torch

import cpu_ops
from cpu_ops._runtime.library import ops


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def cut_short(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(tensor.nbytes - 1)
    return tensor


def calls():
    """Each op, with good arguments by name."""
    cache = torch.randn(2, 1, 16, 8)
    heads = {name: torch.randn(2, 1, 4) for name in ("query", "key", "value")}
    batch = {"block_table": [[0]], "query_start_loc": [0, 2], "seq_lens": [2]}
    return {
        ops.linear: {"x": torch.randn(3, 8), "weight": torch.randn(4, 8), "bias": torch.randn(4)},
        ops._pack_weight: {"weight": torch.randn(4, 8)},
        ops._unpack_rows: {"weight": ops._pack_weight(torch.randn(4, 8)), "rows": torch.tensor([1])}
        | {"in_features": 8, "dtype": torch.float32},
        ops.attention: heads | {"attn_mask": torch.randn(1, 1)},
        ops.write_kv_cache: {"key": heads["key"], "value": heads["value"], "kv_cache": cache}
        | {"slot_mapping": torch.tensor([0, 1])},
        ops.paged_attention: {"query": heads["query"], "kv_cache": cache}
        | {name: torch.tensor(value) for name, value in batch.items()},
        ops._top_k_top_p: {"logits": torch.randn(2, 9), "k": torch.tensor([1, 2]), "p": torch.rand(2)},
    }


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (torch.Tensor.to_mkldnn, "is a sparse or MKL-DNN tensor"),
        (torch.Tensor.to_sparse, "is a sparse or MKL-DNN tensor"),
        (freed, r"needs \d+ bytes of storage, but has 0"),
        (cut_short, r"needs \d+ bytes of storage"),
    ],
)
def test_every_argument_of_every_op_must_have_readable_memory(spoil, words):
    tried = 0
    for op, arguments in calls().items():
        op(**arguments)
        for name, tensor in arguments.items():
            if not isinstance(tensor, torch.Tensor):
                continue
            if spoil is torch.Tensor.to_mkldnn and not (
                tensor.is_floating_point() and torch.backends.mkldnn.is_available()
            ):
                continue
            # vLLM's ops are registered for strided tensors alone, so torch itself refuses the others.
            with pytest.raises((ValueError, NotImplementedError), match=f"{name} {words}|Could not run") as error:
                op(**arguments | {name: spoil(tensor)})
            assert error.type is ValueError or op is ops._top_k_top_p
            tried += 1
    assert tried > 10 or not torch.backends.mkldnn.is_available()


@pytest.mark.parametrize("shape", [(1, 2**58), (2**58, 1), (2**31, 2**31), (2**29, 2**29)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_expanded_weight_that_no_memory_could_hold_is_refused(shape, dtype):
    weight = torch.ones(1, 1, dtype=dtype).expand(shape)
    words = "must be below 1073741824|not enough memory to allocate"
    with pytest.raises((ValueError, RuntimeError), match=words):
        cpu_ops.pack_weight(weight, compress=True)
    with pytest.raises((ValueError, RuntimeError), match=words):
        cpu_ops.pack_weight(torch.ones(1, 1)).__setstate__({"format": 1, "weight": weight})


def test_other_sizes_that_no_memory_could_hold_are_refused():
    with pytest.raises(RuntimeError, match="not enough memory to allocate"):
        cpu_ops.allocate_kv_cache(2**54, 16, 1, 2, torch.float32)
    key = torch.ones(1, 4).expand(2**58, 4)
    with pytest.raises(ValueError, match="key has 288230376151711744 tokens"):
        cpu_ops.attention(torch.ones(1, 4), key, key)
    with pytest.raises(ValueError, match="more elements than memory can hold"):
        cpu_ops.linear(torch.ones(1, 1, 1).expand(2, 2**40, 1), torch.ones(1, 1).expand(2**40, 1))


def test_the_inputs_of_a_cache_write_may_be_views_of_the_cache():
    cache = torch.zeros(2, 1, 16, 8)
    slots = cache.view(-1).view(torch.int64)[:16].copy_(torch.arange(16))
    key, value = cache.view(-1)[32:160].normal_().view(2, 16, 1, 4)
    expected = cache.clone()
    cpu_ops.write_kv_cache(key.clone(), value.clone(), expected, slots.clone())
    cpu_ops.write_kv_cache(key, value, cache, slots)
    assert torch.equal(cache, expected)


@pytest.mark.parametrize("strides", [(0, 128, 8, 1), (256, 0, 8, 1), (128, 128, 8, 1), (256, 64, 8, 1)])
def test_a_cache_whose_blocks_overlap_is_not_written(strides):
    memory = torch.zeros(512)
    with pytest.raises(ValueError, match=r"kv_cache has strides .* must not overlap"):
        cpu_ops.write_kv_cache(*torch.ones(2, 1, 2, 4), memory.as_strided((2, 2, 16, 8), strides), torch.tensor([0]))
    assert not memory.any()


def test_a_result_is_not_written_over_itself_or_over_an_input():
    query = torch.randn(1, 2, 4, 16)
    for memory in (torch.empty(1), torch.empty(16)):
        with pytest.raises(ValueError, match=r"out has strides .* must not overlap"):
            ops._attention_out(memory.expand(query.shape), query, query, query)
    with pytest.raises(ValueError, match="out shares memory with key"):
        ops._attention_out(query, query.clone(), query, query.clone())

    out = torch.zeros(2, 8)
    with pytest.raises(ValueError, match="out shares memory with x"):
        ops._linear_out(out, out, torch.randn(8, 8), -1)
    with pytest.raises(ValueError, match="out shares memory with rows"):
        ops._unpack_rows_out(out, ops._pack_weight(torch.randn(4, 8)), out[0].view(torch.int64)[:2], 8, torch.float32)
    arguments = calls()[ops.paged_attention] | {"block_table": out.view(torch.int32)[:1, :1]}
    with pytest.raises(ValueError, match="out shares memory with block_table"):
        ops._paged_attention_out(out[0].view(2, 1, 4), **arguments)


@pytest.mark.parametrize("shape", [(1, 8), (8, 1), (5, 8)])
def test_gate_and_up_weights_may_have_different_strides(shape):
    x, gate, up = torch.randn(3, shape[1]), torch.randn(shape), torch.randn(shape[::-1]).T
    assert gate.stride() != up.stride()
    assert torch.equal(ops._linear(x, gate, -1, up=up), cpu_ops.linear(x, torch.cat([gate, up]), gated=True))


def test_a_cache_may_have_its_heads_outermost_and_gaps_between_its_blocks():
    caches = torch.zeros(2, 2, 16, 8), torch.zeros(2, 4, 16, 8)[:, ::2].transpose(0, 1)
    key, value = torch.randn(2, 3, 2, 4)
    for cache in caches:
        cpu_ops.write_kv_cache(key, value, cache, torch.tensor([0, 17, 31]))
    assert torch.equal(*caches)


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(70, 1), (2, 3, 1, 1), ()])
def test_a_mask_that_broadcasts_along_the_keys_gives_the_bits_of_a_full_one(isa, mask_dtype, shape):
    query, (key, value) = torch.randn(2, 3, 70, 8).bfloat16(), torch.randn(2, 2, 3, 700, 8).bfloat16()
    mask = torch.randn(shape) > 0 if mask_dtype == torch.bool else (100 * torch.randn(shape)).to(mask_dtype)
    expected = cpu_ops.attention(query, key, value, mask.expand(2, 3, 70, 700).contiguous())
    assert torch.equal(cpu_ops.attention(query, key, value, mask), expected)


def largest_allocation(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        result = function()
    return result, max(event.nbytes() for event in profile.profiler.kineto_results.events())


def test_attention_does_not_spell_out_what_is_broadcast():
    query = torch.randn(1000, 4)
    _, size = largest_allocation(lambda: cpu_ops.attention(query, query, query, torch.randn(1000, 1)))
    assert query.nbytes <= size < 1000 * 1000

    query, key = torch.randn(50, 1, 1, 16), torch.randn(16, 300).T.expand(50, 1, 300, 16)
    result, size = largest_allocation(lambda: cpu_ops.attention(query, key, key))
    assert key[0].nbytes <= size < 5 * key[0].nbytes
    assert torch.equal(result, cpu_ops.attention(query, key.contiguous(), key.contiguous()))


# Each call copies or fills enough to make torch use its own threads. NumPy compares, since torch's ops would hang.
AFTER_A_FORK = """
import os, signal, torch, cpu_ops
torch.set_num_threads(3)
x, weight, heads = torch.randn(512, 512).T, torch.randn(40, 512), torch.randn(64, 4, 512).permute(2, 1, 0)
mask, slots = (torch.randn(512, 512) > 0).T, torch.arange(512, dtype=torch.int32)
query, values, scales = heads.transpose(0, 1), torch.ones(512, 512, dtype=torch.int8).T, torch.ones(512, 1)
def results():
    cache = cpu_ops.allocate_kv_cache(32, 16, 4, 64, torch.float32)
    cpu_ops.write_kv_cache(heads, heads, cache, slots)
    found = [
        cache,
        cpu_ops.allocate_kv_cache(3, 16, 4, 64, torch.float32),
        cpu_ops.linear(x, cpu_ops.pack_weight(weight)),
        cpu_ops.linear(x, cpu_ops.pack_quantized(values, scales, bits=8), residual=x),
        cpu_ops.attention(query, query, query, mask),
    ]
    return [tensor.numpy().tobytes() for tensor in found]
expected = results()
if os.fork():
    os._exit(os.wait()[1] != 0)
signal.alarm(60)
with torch.inference_mode():
    assert results() == expected
os._exit(results() != expected)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="macOS cannot fork a process that has threads")
def test_ops_that_copy_their_arguments_finish_after_a_fork():
    subprocess.run([sys.executable, "-c", AFTER_A_FORK], check=True, timeout=180)
