"""The folder that stands for a GGUF model. It is kept in vLLM's cache, since building a tokenizer takes seconds.

Its files are those of any checkpoint, but in place of weights it has an index of where each tensor is. The tokenizer
has a folder of its own.
"""

import contextlib
import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from cpu_ops._cache_key import cache_key
from cpu_ops._vllm_plugin.checkpoints.gguf import architectures, defaults, files, tokenizer
from cpu_ops._vllm_plugin.checkpoints.gguf.header import MOST_BYTES, StoredTensor
from cpu_ops._vllm_plugin.checkpoints.gguf.sources import Source
from cpu_ops._vllm_plugin.checkpoints.gguf.vocabulary import Vocabulary

TOKENIZER, _INDEX, _CHECKSUM = "tokenizer", "gguf_index.json", "checksum"
_SAMPLES, _SAMPLE_BYTES = 256, 4096


class Wanted(NamedTuple):
    """What the user leaves to the file. A fault in the rest does not stop it from being served."""

    tokenizer: bool = True
    sampling: bool = True


class Index(NamedTuple):
    tensors: dict[str, StoredTensor]
    sources: dict[str, Source]  # These two are as in `architectures.Model`.
    head_sources: dict[str, Source]
    model_class: str
    layers: int
    dtype: str
    expected: tokenizer.Expected


def prepare(paths: list[Path], cache: Path, wanted: Wanted) -> Path:
    """Returns the folder for these files, and writes it unless an earlier start has left it whole."""
    stamps = [(str(path), _digest(path)) for path in paths]
    key = hashlib.sha256(repr((stamps, wanted, cache_key())).encode()).hexdigest()[:16]
    folder = cache / f"{paths[0].stem[:100]}-{key}"
    if _is_whole(folder):
        return folder
    metadata, tensors = files.read(paths)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            (fresh := Path(scratch, "model")).mkdir()
            _write(metadata, tensors, fresh, wanted)
            (fresh / _CHECKSUM).write_bytes(_checksum(fresh))
            if not _is_whole(folder):  # Another server may be starting too.
                shutil.rmtree(folder, ignore_errors=True)
                fresh.rename(folder)
    except ValueError as error:
        raise files.refusal(paths[0], str(error)) from None
    except OSError as error:
        if not _is_whole(folder):
            reason = f"{cache} cannot be written ({error.strerror}); VLLM_CACHE_ROOT moves it"
            raise files.refusal(paths[0], reason) from None
    return folder


def _digest(path: Path) -> str:
    """Tells files apart by their contents, since a copy in a new container has new times.

    It covers the longest header that we read, and samples of the rest. The weights themselves are never cached.
    """
    size = path.stat().st_size
    with path.open("rb") as file:
        digest = hashlib.sha256(repr(size).encode())
        for _ in range(MOST_BYTES >> 20):
            digest.update(file.read(1 << 20))
        for sample in range(1, _SAMPLES + 1) if size > MOST_BYTES else ():
            file.seek(size * sample // _SAMPLES - _SAMPLE_BYTES)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _checksum(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for file in sorted(folder.rglob("*")):
        if file.is_file() and file.name != _CHECKSUM:
            digest.update(bytes(file.relative_to(folder)) + file.read_bytes())
    return digest.digest()


def _is_whole(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder)
    return False


def _write(metadata: dict[str, Any], tensors: dict[str, StoredTensor], folder: Path, wanted: Wanted) -> None:
    model = architectures.describe(metadata, tensors)
    vocabulary = Vocabulary(metadata, model.vocabulary)
    ids = {"bos_token_id": vocabulary.named("bos"), "eos_token_id": vocabulary.named("eos"), "pad_token_id": None}
    sampling = defaults.sampling(metadata) if wanted.sampling else {}
    expected = tokenizer.prepare(vocabulary, metadata, folder / TOKENIZER if wanted.tokenizer else None)
    dtype, [model_class] = model.check_values(), model.config["architectures"]
    contents: dict[str, Any] = {
        "config.json": model.config | ids | {"dtype": dtype},
        "generation_config.json": sampling | {"eos_token_id": vocabulary.ends or None},
        **defaults.pooling(model.keys),
        _INDEX: Index(tensors, model.sources, model.head_sources, model_class, model.layers, dtype, expected)._asdict(),
    }
    for name, value in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(value))


def read_index(folder: Path) -> Index:
    fields = json.loads((folder / _INDEX).read_text())
    tensors = {name: StoredTensor(*x) for name, x in fields["tensors"].items()}
    for kind in ("sources", "head_sources"):
        fields[kind] = {name: Source.from_json(x) for name, x in fields[kind].items()}
    return Index(**fields | {"tensors": tensors, "expected": tokenizer.Expected(*fields["expected"])})
