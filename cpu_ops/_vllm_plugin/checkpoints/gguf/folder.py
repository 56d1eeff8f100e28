"""The folder that stands for a GGUF model. It is kept in vLLM's cache, since reading a header takes many seconds.

config.json, generation_config.json and the tokenizer's files are as in any checkpoint. The index says where each tensor
is, and holds no weights.
"""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from cpu_ops._cache_key import cache_key
from cpu_ops._vllm_plugin.checkpoints.gguf import architectures, files, tokenizer
from cpu_ops._vllm_plugin.checkpoints.gguf.files import StoredTensor

_INDEX = "gguf_index.json"


class Index(NamedTuple):
    tensors: dict[str, StoredTensor]
    names: dict[str, str]  # In Transformers, by the name in GGUF.
    interleaves_heads: bool  # These two are as in `Architecture`.
    norm_offset: int


def prepare(paths: list[Path], cache: Path, *, with_tokenizer: bool) -> Path:
    """Returns the folder for these files, and writes it unless an earlier start has."""
    stamps = [(str(path), path.stat().st_size, path.stat().st_ctime_ns) for path in paths]
    key = hashlib.sha256(repr((stamps, with_tokenizer, cache_key())).encode()).hexdigest()[:16]
    folder = cache / f"{paths[0].stem}-{key}"
    if not (folder / _INDEX).exists():
        folder.mkdir(parents=True, exist_ok=True)
        # Two servers may start at once. Each file appears whole, and the index last.
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _write(paths, Path(scratch), with_tokenizer)
            for file in sorted(Path(scratch).iterdir(), key=lambda file: file.name == _INDEX):
                file.replace(folder / file.name)
    return folder


def _write(paths: list[Path], folder: Path, with_tokenizer: bool) -> None:
    metadata, tensors = files.read(paths)
    try:
        model = architectures.Model(metadata, tensors)
        index = Index(tensors, model.names(), model.architecture.interleaves_heads, model.architecture.norm_offset)
        contents: dict[str, Any] = {
            "config.json": model.config(),
            "generation_config.json": {"eos_token_id": tokenizer.end_token_ids(metadata) or None},
            _INDEX: index._asdict(),
        }
        if with_tokenizer:
            tokenizer.save(paths[0], metadata, folder)
    except ValueError as error:
        raise files.refusal(paths[0], str(error)) from None
    for name, value in contents.items():
        (folder / name).write_text(json.dumps(value))


def read_index(folder: Path) -> Index:
    fields = json.loads((folder / _INDEX).read_text())
    return Index(**fields | {"tensors": {name: StoredTensor(*x) for name, x in fields["tensors"].items()}})
