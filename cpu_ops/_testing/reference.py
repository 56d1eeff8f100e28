"""Reference implementations of the ops in float64, each with a bound on the error of a correct kernel."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cpu_ops._runtime.library import ops

_FLOAT32_ROUNDOFF = 2.0**-24

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class Expected:
    """The exact `value`, and the `slack`: how far float32 arithmetic may move each element before it is rounded."""

    value: Tensor
    slack: Tensor

    def error(self, actual: Tensor) -> float:
        """The error divided by the tolerance, which is at most 1 for a correct result.

        Each element may be off by its slack plus half an ulp of its dtype. Correct rounding has no bias, so the mean
        error in the direction away from zero must be small too. That second test catches a kernel that truncates.
        """
        if actual.shape != self.value.shape:
            raise ValueError(f"the result has shape {list(actual.shape)}, not {list(self.value.shape)}")
        if actual.numel() == 0:
            return 0.0
        info = torch.finfo(actual.dtype)
        half_step = (self.value.abs() + self.slack).clamp(min=info.tiny) * info.eps / 2
        shares = (actual.double() - self.value) / (self.slack + half_step)
        bias = (shares * self.value.sign()).mean().abs() / (0.05 + 4 * self.value.unique().numel() ** -0.5)
        return torch.maximum(shares.abs().max(), bias).nan_to_num(nan=torch.inf).item()


def exact_error(actual: Tensor, expected: Tensor) -> float:
    """As `Expected.error`, for a result that has no tolerance."""
    return 0.0 if torch.equal(actual, expected) else torch.inf


def _sum_roundoff(terms: int) -> float:
    """Bounds the error of a float32 sum, relative to the sum of its terms' magnitudes.

    The worst case grows with the number of terms, but rounding errors have random signs and so grow with its square
    root. Twice the root is about 6 standard deviations. The constant allows for a few operations after the sum.
    """
    return (2 * terms**0.5 + 8) * _FLOAT32_ROUNDOFF


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    gated: bool = False,
    out_scale: float = 1.0,
    residual: Tensor | None = None,
    magnitudes: tuple[Tensor, Tensor] | None = None,
) -> Expected:
    """`magnitudes` are those of the factors that a kernel multiplies, if they can exceed those of x and the weight."""
    x, weight = x.double(), weight.double()
    of_x, of_weight = magnitudes or (x.abs(), weight.abs())
    offset = weight.new_zeros(len(weight)) if bias is None else bias.double()
    sums = x @ weight.T + offset
    slack = (of_x @ of_weight.T + offset.abs()) * _sum_roundoff(x.shape[-1])

    width = len(weight) // 2 if gated else len(weight)
    value = ACTIVATIONS[activation](sums[..., :width])
    error = 1.2 * slack[..., :width]  # No activation has a slope above 1.2.
    if gated:
        up, up_error = sums[..., width:], slack[..., width:]
        value, error = value * up, error * (up.abs() + up_error) + value.abs() * up_error
    value, error = value * out_scale, error * abs(out_scale)
    if residual is not None:
        value = value + residual.double()
    return Expected(value, error + value.abs() * _FLOAT32_ROUNDOFF)


def dequantize(values: Tensor, scales: Tensor, zero_points: Tensor | None, block: tuple[int, int] | None) -> Tensor:
    def spread(blocks: Tensor) -> Tensor:
        height, width = block or (1, max(1, values.shape[1]))
        return blocks.double()[torch.arange(values.shape[0]) // height][:, torch.arange(values.shape[1]) // width]

    return (values.double() - (0 if zero_points is None else spread(zero_points))) * spread(scales)


def round_by_chunks(x: Tensor, bits: int) -> Tensor:
    """Quantises x as "int8_grouped" does, for codes of `bits` in groups of 32, and dequantises it again."""
    limit = {4: 120.0, 5: 112.0}.get(bits, 127.0)
    chunks = F.pad(x.float(), (0, -x.shape[-1] % 32)).unflatten(-1, (-1, 32))
    largest = chunks.abs().amax(-1, keepdim=True)
    codes = (chunks * (torch.tensor(limit) / largest).where(largest > 0, 0)).round()
    return (codes.double() * (largest / limit)).flatten(-2)[..., : x.shape[-1]]


def round_for_gguf(x: Tensor, activations: str, type_name: str) -> Tensor:
    # The doubled values of MXFP4 take 5 bits, and those of IQ4 take 8.
    bits = 4 if type_name == "IQ3_S" else {"Q4": 4, "Q5": 5, "MX": 5}.get(type_name[:2], 8)
    return x if activations == "float" else round_by_chunks(x, bits)


def round_by_rows(x: Tensor, activations: str, scale: float | None, zero_point: int | None) -> tuple[Tensor, Tensor]:
    """Returns x, quantised to int8 and dequantised again, and its zero point times its scale.

    The scale is computed in float32, as the kernels compute it.
    """
    x = x.float()
    low, high = F.pad(x, (0, 1)).aminmax(dim=-1, keepdim=True)
    if scale is not None:
        step, zero = torch.tensor(scale), torch.tensor(float(zero_point or 0))
    else:
        step = torch.maximum(high, -low) / 127 if activations == "int8" else (high - low) / 255
        step = step.where(step > 0, 1)
        zero = torch.zeros(()) if activations == "int8" else (-128 - low / step).round()
    return (((x / step).round() + zero).clamp(-128, 127) - zero).double() * step, zero.double() * step


def quantized_linear(x: Tensor, weight: dict[str, Any], **epilogue: Any) -> Expected:
    """`weight` holds the keyword arguments of `pack_quantized`. The kernels multiply zero points by themselves."""
    activations, zero = weight.get("activations", "float"), torch.zeros(())
    if activations == "int8_grouped":
        x = round_by_chunks(x, weight["bits"])
    elif activations != "float":
        x, zero = round_by_rows(x, activations, weight.get("input_scale"), weight.get("input_zero_point"))
    values, scales, zero_points, block = (weight[name] for name in ("values", "scales", "zero_points", "block"))
    negated = None if zero_points is None else -zero_points.double().abs()
    magnitudes = x.double().abs() + 2 * zero.abs(), dequantize(values.double().abs(), scales.abs(), negated, block)
    return linear(x, dequantize(values, scales, zero_points, block), magnitudes=magnitudes, **epilogue)


def rotary(x: Tensor, cos: Tensor, sin: Tensor, norm: Tensor | None = None, eps: float = 0.0) -> Expected:
    """Rotates x, which is [tokens, heads, head_size], after any RMSNorm. The tables are as wide as a head, or half."""
    x = x.double() if norm is None else F.rms_norm(x.double(), norm.shape, norm.double(), eps)
    cos, sin = (table.double().repeat(1, x.shape[-1] // table.shape[-1])[:, None] for table in (cos, sin))
    first, second = x.chunk(2, -1)
    terms = x * cos, torch.cat([-second, first], -1) * sin
    return Expected(terms[0] + terms[1], (terms[0].abs() + terms[1].abs()) * _sum_roundoff(x.shape[-1]))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    scale: float | None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Expected:
    """Attention on [..., heads, length, head_size]. `bias` is added to the scores, and is -inf for a masked key."""
    # An ISA with bfloat16 dot instructions rounds the softmax weights to bfloat16 before it multiplies them by V.
    weight_roundoff = 2.0**-8 if query.dtype == torch.bfloat16 and ops._rounds_softmax_weights() else 0.0
    query, key, value = query.double(), key.double(), value.double()
    head_size, length = query.shape[-1], key.shape[-2]
    scale = head_size**-0.5 if scale is None else scale
    scores = query @ key.mT * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + bias
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.double()[:, None, None])
    weights = (scores - total).exp().nan_to_num(nan=0.0)

    # An absolute error in a score becomes a relative error in its softmax weight, and in the softmax's denominator.
    score_error = query.abs() @ key.abs().mT * abs(scale) * _sum_roundoff(head_size)
    score_error = score_error + 4 * _FLOAT32_ROUNDOFF * bias.abs().nan_to_num(posinf=0.0)
    weight_error = weights * (score_error + _sum_roundoff(length) + weight_roundoff)
    slack = (weight_error + weights * weight_error.sum(-1, keepdim=True)) @ value.abs()
    return Expected(weights @ value, slack)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Expected:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    bias = torch.zeros(query.shape[-2], key.shape[-2], dtype=torch.float64)
    if is_causal:
        bias = torch.full_like(bias, -torch.inf).triu(1)
    if attn_mask is not None:
        bias = torch.where(attn_mask, bias, -torch.inf) if attn_mask.dtype == torch.bool else bias + attn_mask
    return _attend(query, key, value, bias, scale)


def paged_attention(
    queries: list[Tensor],
    keys: list[Tensor],
    values: list[Tensor],
    *,
    scale: float | None = None,
    causal: bool = True,
    sliding_window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Expected:
    """Takes each request's tensors as [tokens, heads, head_size], so it does not depend on the layout of a cache."""
    results = []
    for query, key, value in zip(queries, keys, values, strict=True):
        distance = torch.arange(len(key)) - torch.arange(len(key) - len(query), len(key))[:, None]
        bias = torch.zeros(distance.shape, dtype=torch.float64)
        if causal:
            bias[distance > 0] = -torch.inf
        if sliding_window is not None:
            bias[distance.abs() >= sliding_window] = -torch.inf
        if alibi_slopes is not None:
            bias = bias + alibi_slopes.double()[:, None, None] * distance
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        query, key, value = (x.transpose(0, 1) for x in (query, key, value))
        results.append(_attend(query, key, value, bias, scale, softcap, sinks))
    return Expected(
        torch.cat([result.value.transpose(0, 1) for result in results]),
        torch.cat([result.slack.transpose(0, 1) for result in results]),
    )


def route(
    logits: Tensor,
    top_k: int,
    *,
    uses_sigmoid: bool = False,
    bias: Tensor | None = None,
    clusters: int = 1,
    top_clusters: int = 1,
    renormalizes: bool = False,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The ids and weights of each token's experts."""
    scores = logits.double().sigmoid() if uses_sigmoid else logits.double().softmax(1)
    merits = (scores if bias is None else scores + bias).unflatten(1, (clusters, -1))
    of_clusters = merits.sort(descending=True).values[..., : 1 if bias is None else 2].sum(2)
    ranks = of_clusters.argsort(descending=True, stable=True).argsort()
    merits = merits.masked_fill(ranks[..., None] >= top_clusters, -torch.inf).flatten(1)
    ids = merits.argsort(descending=True, stable=True)[:, :top_k]
    weights = scores.gather(1, ids)
    return ids, scale * weights / (weights.sum(1, keepdim=True) if renormalizes else 1)
