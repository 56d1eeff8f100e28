"""Finds out whether a model gives the same results on packed batches, by its structure and then by trying."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from cpu_ops._optimize.regions import uncompiled
from cpu_ops._optimize.transformers import attention
from cpu_ops._optimize.transformers.attention import PackedCall
from cpu_ops._optimize.transformers.packing import Packer, run_packed
from cpu_ops._optimize.transformers.pages import HeadShape
from cpu_ops._prepack.packed_tensor import PackedTensor


class NotPackable(Exception):
    """Says why."""


def try_packing(model: Any, forward: Callable[..., Any]) -> Packer:
    """Compares a small padded batch, and one more step after it, with the same batch packed."""
    config = model.config.get_text_config()
    before = config._attn_implementation
    if model.main_input_name != "input_ids" or before not in ("sdpa", attention.NAME):
        raise NotPackable('it takes no tokens, or its attention is not "sdpa"')
    if not (model._supports_flash_attn or model._supports_attention_backend):
        raise NotPackable("its attention may need a whole mask")
    if any(isinstance(part, nn.Conv1d) for part in model.modules()):
        raise NotPackable("it has convolutions, which would run from one row into the next")
    config._attn_implementation = {"": attention.NAME}  # In this form, it leaves the inner configs as they are.
    try:
        with torch.inference_mode(False), torch.no_grad(), uncompiled():
            return _compare(model, forward)
    except Exception as error:  # A model may raise anything.
        config._attn_implementation = {"": before}
        raise NotPackable(str(error) if isinstance(error, NotPackable) else f"a trial raised {error!r}") from error


def _compare(model: Any, forward: Callable[..., Any]) -> Packer:
    layers: list[tuple[HeadShape, bool, int | None]] = []

    def watch(module: Any, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("position_bias") is not None:
            raise NotPackable("its attention has a position bias")
        layers.append(((key.shape[1], key.shape[3]), attention.is_causal(module, kwargs), kwargs.get("sliding_window")))
        return sdpa_attention_forward(module, query, key, *args, **kwargs)

    tokens = torch.arange(12, device="cpu").view(2, 6) * 7 % 11 + 3
    is_real = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]], dtype=torch.bool, device="cpu")
    forward(input_ids=tokens, attention_mask=is_real, cpu_ops_attention=watch)
    if not layers:
        raise NotPackable("its attention does not go through `AttentionInterface`")
    shapes, causal, windows = zip(*layers, strict=True)
    _check_masks(model.config.get_text_config(), set(causal), windows)

    is_real = is_real if causal[0] else is_real.flip(1)  # As each kind is padded.
    packer = Packer(model, list(shapes), causal[0])
    is_coarse = any(
        x.dtype != torch.float32 or (isinstance(x, PackedTensor) and x._block_type) for x in model.parameters()
    )
    dense, paged = ({"cache": DynamicCache(config=model.config)} if causal[0] else {} for _ in range(2))
    for start, end in ((0, 5), (5, 6)) if causal[0] else ((0, 6),):
        inputs = {"input_ids": tokens[:, start:end], "attention_mask": is_real[:, :end]}
        if not (batch := packer.pack(inputs | paged)):
            raise NotPackable("its cache has layers of another kind, or fewer than it has blocks")
        call = PackedCall(batch.shape, batch.layout, batch.pages.memories)
        with batch:
            actual = run_packed(forward, batch.arguments, call)
        if call.blocks_done != len(shapes):
            raise NotPackable("its blocks do not attend once each")
        _check_results(
            actual,
            forward(**inputs, **dense),
            is_real[:, start:end],
            0.1 if is_coarse else 1e-3,
        )
    return packer


def _check_masks(config: Any, causal: set[bool], windows: tuple[int | None, ...]) -> None:
    """The trial is too short to reach the end of a window."""
    kinds = getattr(config, "layer_types", None)
    kinds = kinds or ["sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"] * len(
        windows
    )
    seen = ["sliding_attention" if window else "full_attention" for window in windows]
    if list(kinds) != seen or len(causal) > 1 or (any(windows) and False in causal):
        raise NotPackable("it has attention that is not plain, causal or a causal sliding window")


def _check_results(actual: Any, expected: Any, is_real: Tensor, tolerance: float) -> None:
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(theirs, Tensor):
            continue
        if theirs.dim() > 2:
            ours, theirs = ours[is_real], theirs[is_real]
        if not (ours.double() - theirs.double()).norm() <= tolerance * theirs.double().norm():
            raise NotPackable("a trial gave other results")
