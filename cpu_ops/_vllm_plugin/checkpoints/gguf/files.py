"""Finds the files of a GGUF model, and joins their headers."""

import re
from pathlib import Path
from typing import Any

from cpu_ops._vllm_plugin.checkpoints.gguf import header
from cpu_ops._vllm_plugin.checkpoints.gguf.header import StoredTensor
from cpu_ops._vllm_plugin.refusal import Refusal

# llama.cpp names the parts of a model so.
PART = re.compile(r"(.*)-(\d{5})-of-(?!00000)(\d{5})\.gguf")
# Beside a model's files lie those of its image encoder, and the statistics that it was quantised with.
_NO_MODEL = re.compile(r"(^|[-._])mmproj|(^|\.)imatrix[^-.]*\.gguf")


def refusal(path: Path | str, reason: str) -> Refusal:
    return Refusal(f"cpu-ops cannot serve {path}: {reason}")


def holds_a_model(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and not _NO_MODEL.search(path.name)


def find(path: Path) -> list[Path] | None:
    """Takes a file or any of its parts, or a folder of one model. Returns None if that is not in GGUF."""
    if path.is_dir():
        return None if (path / "config.json").exists() else one_model(path, list(filter(holds_a_model, path.iterdir())))
    if path.is_file() and path.suffix.lower() != ".gguf":  # Ollama names its files by their hash.
        with path.open("rb") as file:
            return [path.absolute()] if file.read(len(header.MAGIC)) == header.MAGIC else None
    return one_model(path, [path]) if path.suffix.lower() == ".gguf" else None


def one_model(name: Path | str, candidates: list[Path]) -> list[Path] | None:
    """The files, in order, of the model that all candidates belong to."""
    models = {tuple(parts_of(x.absolute())) for x in candidates}
    if len(models) > 1:
        raise refusal(name, f"it has several models, so name one of {', '.join(sorted(x[0].name for x in models))}")
    for part in next(iter(models), ()):
        if not part.is_file():
            raise refusal(name, f"there is no file {part}")
    return list(models.pop()) if models else None


def parts_of(path: Path) -> list[Path]:
    if not (part := PART.fullmatch(path.name)):
        return [path]
    stem, _, count = part.groups()
    return [path.with_name(f"{stem}-{i + 1:05}-of-{count}.gguf") for i in range(int(count))]


def read(paths: list[Path]) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """Returns the model's keys, which are in its first part, and its tensors by name."""
    metadata: dict[str, Any] = {}
    tensors: dict[str, StoredTensor] = {}
    for number, path in enumerate(paths):
        try:
            keys, of_part = header.read(path)
        except ValueError as error:
            raise refusal(path, str(error)) from None
        if (parts := keys.get("split.count") or 1) != len(paths):
            raise refusal(path, f"it is one of {parts} parts by split.count, so name it as in m-00001-of-00003.gguf")
        if keys.get("split.no", 0) != number:
            raise refusal(path, f"its name makes it part {number + 1}, but its split.no is that of another")
        for tensor in of_part:
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise refusal(path, f"the model has the tensor {tensor.name} twice")
        metadata = metadata or keys
    if len(paths) > 1 and (count := metadata.get("split.tensors.count")) != len(tensors):
        raise refusal(paths[0], f"its parts have {len(tensors)} tensors, but split.tensors.count is {count}")
    return metadata, tensors
