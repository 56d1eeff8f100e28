"""Finds a GGUF model on Hugging Face's Hub, by the names that llama.cpp, Ollama and the Hub's own pages give it."""

import glob
import re
from pathlib import Path
from typing import Any

import httpx
import huggingface_hub as hub

from cpu_ops._vllm_plugin.checkpoints.gguf import files

_NAME = re.compile(
    r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(?P<repository>\w[\w.-]*/[\w.-]+)"
    r"(?::(?P<type>[\w.-]+)|/(?:(?:blob|resolve)/(?P<revision>[^/]+)/)?(?P<file>.+\.gguf))",
    re.IGNORECASE,
)
_TYPE = re.compile(r"(?:^|[-._])((?:UD-)?(?:[IT]?Q\d|B?F16|FP16|F32|MXFP4|NVFP4)\w*)$")


def is_name(model: str) -> bool:
    """A file's relative path can look the same, so one whose first part is a folder here is taken for a path."""
    name = _NAME.fullmatch(model)
    return bool(name and not Path(model if name["type"] else model.split("/")[0]).exists())


def _stem(file: Path) -> str:
    return (part[1] if (part := files.PART.fullmatch(file.name)) else file.stem).upper()


def _type_of(file: Path) -> str:
    return kind[1] if (kind := _TYPE.search(_stem(file))) else _stem(file)


def _choose(model: str, name: re.Match[str], listed: list[Path]) -> list[Path]:
    models = sorted(filter(files.holds_a_model, listed))
    if name["file"]:
        chosen = [x for x in models if x in files.parts_of(Path(name["file"]))]
    else:
        kind = name["type"].upper().removesuffix(".GGUF")
        # Q4_K_XL also finds UD-Q4_K_XL, but only where no file has just that type.
        ending = re.compile(rf"(^|[-._]){re.escape(kind)}$")
        chosen = [x for x in models if _type_of(x) == kind] or [x for x in models if ending.search(_stem(x))]
    if not chosen:
        types = ", ".join(sorted(set(map(_type_of, models)))) or "none"
        raise files.refusal(model, f"that repository has no such GGUF file; the types that it has are {types}")
    if len(firsts := sorted({f"{name['repository']}/{files.parts_of(x)[0]}" for x in chosen})) > 1:
        raise files.refusal(model, f"several files have that type, so name one of {', '.join(firsts)}")
    return chosen


def _list(repository: str, options: dict[str, Any]) -> list[Path]:
    """Without the Hub, these are the files that have been downloaded before."""
    try:
        return list(map(Path, hub.list_repo_files(repository, revision=options["revision"], token=options["token"])))
    except (hub.errors.OfflineModeIsEnabled, httpx.TransportError):
        snapshot = Path(hub.snapshot_download(repository, local_files_only=True, allow_patterns=[], **options))
        return [file.relative_to(snapshot) for file in snapshot.rglob("*")]


def download(model: str, revision: str | None, cache_dir: str | None, token: bool | str | None) -> list[Path] | None:
    """Returns the model's files in order. It fetches no others."""
    name = _NAME.fullmatch(model)
    assert name
    options: dict[str, Any] = {"revision": revision or name["revision"], "cache_dir": cache_dir, "token": token}
    try:
        chosen = _choose(model, name, _list(name["repository"], options))
        patterns = [glob.escape(str(file)) for file in chosen]
        snapshot = hub.snapshot_download(name["repository"], allow_patterns=patterns, **options)
    except (hub.errors.HfHubHTTPError, hub.errors.LocalEntryNotFoundError) as error:
        reason = " ".join(str(error).split())
        raise files.refusal(model, f"there is no such file here, and the Hub did not give it ({reason})") from None
    return files.one_model(model, [Path(snapshot, file) for file in chosen])
