"""What is counted: each case's inputs, its multiply-adds, and the result that a program must give."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# These match protocol.h.
N = K = 2048
HEADS, KV_HEADS, HEAD_SIZE, KEYS = 8, 2, 128, 1024

Floats = NDArray[np.float32]


def _write_bfloat16(path: Path, values: NDArray[np.floating]) -> Floats:
    """Truncates `values` to bfloat16 and writes them. Returns what was written."""
    bits = values.astype(np.float32, copy=False).view(np.uint32) >> 16
    bits.astype(np.uint16).tofile(path)
    return (bits << 16).view(np.float32)


@dataclass(frozen=True)
class Linear:
    """A linear layer with no bias. `bits` is that of the weight's codes, or None if the weight is bfloat16."""

    bits: int | None = None
    group_size: int = K

    def multiply_adds(self, m: int) -> int:
        return m * N * K

    def write_inputs(self, folder: Path, m: int) -> Floats:
        """Returns the result that they should give."""
        random = np.random.default_rng(0)
        if self.bits is None:
            weight = _write_bfloat16(folder / "weight.bf16", random.standard_normal((N, K), np.float32) / 32)
        else:
            largest = 2 ** (self.bits - 1) - 1
            codes = random.integers(-largest, largest, (N, K), np.int8, endpoint=True)
            codes.tofile(folder / "codes.i8")
            scales = (1 + random.random((N, K // self.group_size), np.float32)) / 1024
            weight = codes * _write_bfloat16(folder / "scales.bf16", scales).repeat(self.group_size, axis=1)
        return _write_bfloat16(folder / "x.bf16", random.standard_normal((m, K), np.float32)) @ weight.T


@dataclass(frozen=True)
class Blocks(Linear):
    """A linear layer whose weight is blocks of one of GGUF's types, or of ours, with integer activations."""

    type_name: str = ""

    def write_inputs(self, folder: Path, m: int) -> Floats:
        import torch  # It takes seconds to import, and the other cases do without.

        from cpu_ops._testing.samples import GGUF_TYPES, gguf_blocks
        from cpu_ops._weights.formats.blocks import BlockFormat

        torch.manual_seed(0)
        if self.type_name in GGUF_TYPES:
            format, data = BlockFormat.pack(
                gguf_blocks(N, K, self.type_name), None, self.type_name, K, True, torch.float32
            )
        else:
            format, data = BlockFormat.quantize(torch.randn(N, K) / 32, self.type_name)
        format.blocks(data)[0].numpy().tofile(folder / "blocks.u8")
        return (
            _write_bfloat16(folder / "x.bf16", torch.randn(m, K).numpy()) @ format.unpack(data, torch.float32).numpy().T
        )


@dataclass(frozen=True)
class Attention:
    """Causal attention for one request, whose queries are the last M tokens of its context."""

    def multiply_adds(self, m: int) -> int:
        """Counts only the keys that a query can see."""
        return 2 * HEADS * HEAD_SIZE * sum(range(KEYS - m + 1, KEYS + 1))

    def write_inputs(self, folder: Path, m: int) -> Floats:
        """Returns the result that they should give."""
        random = np.random.default_rng(0)

        def by_head(name: str, tokens: int, heads: int) -> Floats:
            values = random.standard_normal((tokens, heads, HEAD_SIZE), np.float32)
            return _write_bfloat16(folder / f"{name}.bf16", values).swapaxes(0, 1).repeat(HEADS // heads, axis=0)

        keys, values = by_head("keys", KEYS, KV_HEADS), by_head("values", KEYS, KV_HEADS)
        scores = by_head("queries", m, HEADS) @ keys.swapaxes(1, 2) / HEAD_SIZE**0.5
        weights = np.exp(scores) * np.tri(m, KEYS, KEYS - m, np.float32)
        return (weights / weights.sum(axis=2, keepdims=True) @ values).swapaxes(0, 1)


CASES: dict[str, Linear | Attention] = {
    "bf16": Linear(),
    "w8a8": Linear(8),
    "w4a8": Linear(4),
    "w4a8_g128": Linear(4, 128),
    "w4a8_g32": Linear(4, 32),
    **{name: Blocks(type_name=name) for name in ("Q4_0", "Q4_K", "Q8_0", "ROT4", "ROT8", "INT12")},
    "attention": Attention(),
}
