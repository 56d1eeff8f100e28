"""Fusing rotary embedding with the KV write gives the bits of the loops that Inductor generates without it."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import cpu_ops
from cpu_ops._testing.samples import PagedBatch
from inductor_lowerings._passes import rotary_write

HEADS, KV_HEADS, TOKENS = 4, 2, 19


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def as_in_vllm(x, cos, sin):
    (x1, x2), cos, sin = x.chunk(2, -1), cos.unsqueeze(-2), sin.unsqueeze(-2)
    return torch.cat([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1)


def as_in_transformers(x, cos, sin):
    x, half = x.view(1, *x.shape).transpose(1, 2), x.shape[-1] // 2
    rotated = x * cos.unsqueeze(1) + torch.cat([-x[..., half:], x[..., :half]], -1) * sin.unsqueeze(1)
    return rotated.transpose(1, 2).reshape(-1, x.shape[1], x.shape[3])


def interleaved(x, cos, sin):
    x1, x2, cos, sin = x[..., ::2], x[..., 1::2], cos.unsqueeze(-2), sin.unsqueeze(-2)
    return torch.stack([x1 * cos - x2 * sin, x2 * cos + x1 * sin], -1).flatten(-2)


def run(rotate, head_size, has_norm, dtype):
    """Returns the layer's result, its cache, and whether the fused op made them."""
    torch.manual_seed(0)
    batch = PagedBatch([(TOKENS, TOKENS)], HEADS, KV_HEADS, head_size, dtype)
    qkv, norms = torch.randn(TOKENS, HEADS + 2 * KV_HEADS, head_size, dtype=dtype), torch.randn(2, head_size).to(dtype)
    shape = (1, TOKENS, head_size) if rotate is as_in_transformers else (TOKENS, head_size // 2)

    def layer(qkv, cos, sin, query_norm, key_norm, cache, slots):
        query, key, value = qkv.split([HEADS, KV_HEADS, KV_HEADS], 1)
        if has_norm:
            query, key = rms_norm(query, query_norm), rms_norm(key, key_norm)
        query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        cpu_ops.write_kv_cache(key, value, cache, slots)
        return cpu_ops.paged_attention(query, cache, *batch.arguments()[2:])

    torch._dynamo.reset()
    tables = [torch.randn(shape, dtype=dtype) for _ in range(2)]
    compiled = torch.compile(layer, backend="cpu_ops", fullgraph=True)
    out, [code] = run_and_get_code(compiled, qkv, *tables, *map(torch.clone, norms), batch.cache.zero_(), *batch.slots)
    return out, batch.cache, "rotary_write" in code


@pytest.mark.parametrize(
    ("rotate", "head_size", "has_norm", "dtype"),
    [
        (as_in_vllm, 64, False, torch.bfloat16),
        (as_in_vllm, 128, True, torch.bfloat16),
        (as_in_vllm, 24, True, torch.float32),
        (as_in_transformers, 64, False, torch.float16),
        (as_in_transformers, 128, True, torch.bfloat16),
        (as_in_transformers, 64, True, torch.float32),
    ],
)
@torch._inductor.config.patch(fx_graph_cache=False)
@torch._functorch.config.patch(enable_autograd_cache=False)
def test_fusing_changes_no_bit(rotate, head_size, has_norm, dtype, monkeypatch):
    out, cache, is_fused = run(rotate, head_size, has_norm, dtype)
    monkeypatch.setattr(rotary_write, "fuse_rotary_writes", lambda graph: None)
    expected_out, expected_cache, is_still_fused = run(rotate, head_size, has_norm, dtype)
    assert (is_fused, is_still_fused) == (True, False)
    assert torch.equal(cache, expected_cache)
    assert torch.equal(out, expected_out)


def test_another_kind_of_rotation_is_left_to_inductor():
    out, _, is_fused = run(interleaved, 16, False, torch.float32)
    assert not is_fused
    assert out.isfinite().all()
