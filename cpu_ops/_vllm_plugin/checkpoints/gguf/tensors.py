"""What the contents of a model's tensors say: whether its download ended, and which dtype holds its floats."""

import torch
from torch import Tensor

from cpu_ops._vllm_plugin.checkpoints.gguf.header import FLOAT_TYPES, StoredTensor

_MAY_BE_ZERO = (".bias", "attn_output.weight", "ffn_down.weight", "ffn_down_exps.weight", "ssm_out.weight")


def _chunks(values: Tensor) -> tuple[Tensor, ...]:
    """So that a scan takes little memory, and can stop early."""
    return values.flatten().split(1 << 18)


def refuse_unwritten(tensors: list[StoredTensor]) -> None:
    """A downloader may make the whole file first, as zeros. Models that were made deeper do have layers that add 0."""
    for tensor in tensors:
        if not tensor.name.endswith(_MAY_BE_ZERO) and not any(chunk.any() for chunk in _chunks(tensor.data())):
            raise ValueError(f"{tensor.name} is all zeros, as after a download that stopped")


def narrowest_dtype(tensors: list[tuple[StoredTensor, int]], candidates: list[torch.dtype]) -> torch.dtype:
    """The first candidate that holds every float of the model exactly, or else float32.

    Each tensor comes with what the converter has added to its values.
    """

    def holds(dtype: torch.dtype, tensor: StoredTensor, added: int) -> bool:
        if FLOAT_TYPES.get(tensor.type_name, dtype) == dtype:
            return True
        values = tensor.floats() - added if added else tensor.floats()
        return all(torch.equal(chunk.to(dtype).to(chunk.dtype), chunk) for chunk in _chunks(values))

    return next((dtype for dtype in candidates if all(holds(dtype, *x) for x in tensors)), torch.float32)
