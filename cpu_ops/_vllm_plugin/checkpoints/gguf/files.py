"""Finds the files of a GGUF model, and reads their headers with the `gguf` package."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from cpu_ops._vllm_plugin.refusal import Refusal
from cpu_ops._weights.formats.grouped import block_of

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}

# llama.cpp names the parts of a model so.
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


class StoredTensor(NamedTuple):
    """Where a tensor is in a file. `shape` is in torch's order, and counts weights."""

    name: str
    type_name: str
    shape: list[int]
    path: str
    offset: int
    size: int

    def data(self) -> Tensor:
        """The mapped bytes, as [..., bytes of a row]. Dropping the result unmaps them."""
        mapped = numpy.memmap(self.path, numpy.uint8, "c", self.offset, (self.size,))
        return torch.from_numpy(mapped).view(*self.shape[:-1], -1)


def refusal(path: Path | str, reason: str) -> Refusal:
    return Refusal(f"cpu-ops cannot serve {path}: {reason}")


def find(model: str, revision: str | None = None, download_dir: str | None = None) -> list[Path] | None:
    """Returns the model's files in order, or None if it is not in GGUF.

    `model` is a file or any of its parts, a folder of one such model, or "owner/repository:TYPE" on the Hub.
    """
    path = Path(model)
    if path.is_dir():
        candidates = [] if (path / "config.json").exists() else sorted(path.glob("*.gguf"))
    elif path.suffix.lower() == ".gguf":
        candidates = [path]
    elif not path.exists() and (on_hub := re.fullmatch(r"([\w.-]+/[\w.-]+):(\w+)", model)):
        candidates = _download(on_hub[1], on_hub[2], revision, download_dir)
    else:
        candidates = []
    # An "mmproj" file holds the image encoder that goes with a model.
    models = {tuple(_parts(x)) for x in candidates if len(candidates) == 1 or not x.name.startswith("mmproj")}
    if len(models) > 1:
        raise refusal(model, f"it has several models, so name one of {', '.join(sorted(x[0].name for x in models))}")
    for part in next(iter(models), ()):
        if not part.is_file():
            raise refusal(model, f"there is no file {part}")
    return list(models.pop()) if models else None


def _download(repository: str, kind: str, revision: str | None, folder: str | None) -> list[Path]:
    from huggingface_hub import snapshot_download

    patterns = [f"*[-._]{name}{end}" for name in {kind.upper(), kind.lower()} for end in (".gguf", "-0*-of-*.gguf")]
    snapshot = Path(snapshot_download(repository, revision=revision, cache_dir=folder, allow_patterns=patterns))
    found = sorted({path for pattern in patterns for path in snapshot.rglob(pattern)})
    if not found:
        raise refusal(f"{repository}:{kind}", f"that repository has no GGUF file of the type {kind}")
    return found


def _parts(path: Path) -> list[Path]:
    if not (part := _PART.fullmatch(path.name)):
        return [path.absolute()]
    stem, _, count = part.groups()
    return [path.absolute().with_name(f"{stem}-{i + 1:05}-of-{count}.gguf") for i in range(int(count))]


def read(paths: list[Path]) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """Returns the model's metadata, and its tensors by name. It refuses a type that we lack."""
    headers = [_read_header(path) for path in paths]
    metadata = headers[0][0]
    if (parts := metadata.get("split.count") or 1) != len(paths):
        raise refusal(paths[0], f"it is one of {parts} parts, whose names must end as in -00001-of-{parts:05}.gguf")
    tensors = {tensor.name: tensor for _, of_part in headers for tensor in of_part}
    for tensor in tensors.values():
        try:
            _ = tensor.type_name in FLOAT_TYPES or block_of(tensor.type_name)
        except ValueError:
            raise refusal(tensor.path, f"{tensor.name} has the type {tensor.type_name}, which cpu-ops lacks") from None
    return metadata, tensors


def _read_header(path: Path) -> tuple[dict[str, Any], list[StoredTensor]]:
    try:
        import gguf
    except ImportError:
        raise refusal(path, "reading it needs the package gguf; run `pip install gguf`") from None
    try:
        reader = gguf.GGUFReader(path)
        metadata = {key: field.contents() for key, field in reader.fields.items()}
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise refusal(path, f"it is cut short, damaged, or too new for the package gguf ({error})") from None
    if reader.byte_order != "I":
        raise refusal(path, "it is big-endian")
    return metadata, [
        StoredTensor(x.name, x.tensor_type.name, x.shape[::-1].tolist(), str(path), int(x.data_offset), int(x.n_bytes))
        for x in reader.tensors
    ]
