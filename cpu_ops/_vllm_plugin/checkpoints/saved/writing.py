"""Saves a quantised checkpoint.

vLLM first loads the model from stand-ins alone. That shows which rows of which tensors `--quantization` would quantise,
and to which type. Any other tensor is saved as it is, and is quantised at load if it ever was.
"""

import dataclasses
import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]
from safetensors.torch import save_file
from torch import Tensor
from vllm import EngineArgs
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload import finalize_layerwise_processing
from vllm.v1.executor import Executor

from cpu_ops._vllm_plugin import dtype_of
from cpu_ops._vllm_plugin.checkpoints import at_load
from cpu_ops._vllm_plugin.checkpoints.saved import stand_ins
from cpu_ops._vllm_plugin.checkpoints.saved.tensors import FORMAT, Quantized
from cpu_ops._weights.formats.blocks import OWN_TYPES

Weights = Iterable[tuple[str, Tensor]]
Progress = Callable[[Weights, int], Weights]

_LOAD_FORMAT = "cpu_ops_planning"
_SHARD_BYTES = 1 << 30
_MOST_RUNS = 4  # A tensor whose types alternate more often stays plain.

# The tokenizer, the processors, the licence, and the modules of sentence-transformers.
_OTHER_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "*.md", "LICENSE*", "[0-9]_*/*"]
_NOT_COPIED = ["*.index.json", "params.json", "onnx/*", "openvino/*", "original/*", ".*"]


class _Plan(BaseException):
    """Ends vLLM's start once the plan is known. It is no `Exception`, which vLLM would log as a failure.

    Attributes:
        types: For each tensor to quantise, by its name, the type and the length of each run of its rows.
    """

    def __init__(self, read: Callable[[], Weights], count: int, types: dict[str, list[tuple[str, int]]]) -> None:
        self.read, self.count, self.types = read, count, types


class _Planner:
    def __init__(self) -> None:
        self.names: list[str] = []
        self._types: dict[int, Tensor] = {}  # By a tensor's number: each row's index in OWN_TYPES, or -1.
        self._layers: list[set[int]] = []  # The tensors of each quantised layer.
        self._plain: set[int] = set()

    def with_stand_ins(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            self.names.append(name)
            if stand_ins.can_stand_for(tensor):
                self._types[len(self.names)] = torch.full((tensor.shape[:-1].numel(),), -1, dtype=torch.int8)
                tensor = stand_ins.stand_in(len(self.names), tensor.shape, tensor.dtype)
            yield name, tensor

    def note_quantized(self, weight: Tensor, type_name: str) -> None:
        if addresses := stand_ins.addresses_in(weight):
            self._layers.append(set(addresses.numbers.tolist()) - {0})
            for number in self._layers[-1]:
                self._types[number][addresses.rows[addresses.numbers == number]] = OWN_TYPES.index(type_name)

    def note_plain(self, parameter: Tensor) -> None:
        if parameter.dim() > 1 and (addresses := stand_ins.addresses_in(parameter.flatten(0, -2))):
            self._plain |= set(addresses.numbers.tolist())

    def types(self) -> dict[str, list[tuple[str, int]]]:
        runs = {number: x.unique_consecutive(return_counts=True) for number, x in self._types.items()}
        plain = self._plain | {number for number, (kinds, _) in runs.items() if -1 in kinds or len(kinds) > _MOST_RUNS}
        # A layer is made wholly of stand-ins, or of none.
        while mixed := [layer for layer in self._layers if layer & plain and not layer <= plain]:
            plain = plain.union(*mixed)
        return {
            self.names[number - 1]: [(OWN_TYPES[kind], int(count)) for kind, count in zip(*run, strict=True)]
            for number, run in runs.items()
            if number not in plain
        }


@register_model_loader(_LOAD_FORMAT)
class _PlanningLoader(DefaultModelLoader):
    def __init__(self, load_config: Any) -> None:
        super().__init__(dataclasses.replace(load_config, load_format="hf"))

    def load_weights(self, model: Any, model_config: Any) -> None:
        if getattr(model, "secondary_weights", None):
            raise ValueError("its weights are in several repositories")
        planner = _Planner()
        with at_load.only_watching(planner.note_quantized):
            model.load_weights(planner.with_stand_ins(self.get_all_weights(model_config, model)))
            finalize_layerwise_processing(model, model_config)
            at_load.quantize_embeddings(model, model_config.quantization.removeprefix("cpu_"))
        for parameter in model.parameters():
            planner.note_plain(parameter.data)
        # With no model to ask, vLLM reads every tensor, such as those of an MTP head.
        raise _Plan(lambda: self.get_all_weights(model_config, torch.nn.Module()), len(planner.names), planner.types())


def save(model: str, folder: Path, method: str, progress: Progress, **options: Any) -> None:
    """`folder` must not exist. It appears only once it is whole. `options` are vLLM's, such as `revision`."""
    arguments = EngineArgs(model, load_format=_LOAD_FORMAT, config_format="hf", enforce_eager=True, **options)
    if kind := arguments.create_model_config().quantization:
        raise ValueError(f"{model} is quantised already, with {kind}")
    arguments.quantization = method
    config = arguments.create_engine_config()
    try:
        Executor.get_class(config)(config)
        raise AssertionError("vLLM has not used our loader")
    except _Plan as made:
        plan = made.with_traceback(None)

    dtype = dtype_of(config.model_config)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}-", dir=folder.parent) as scratch:
        (fresh := Path(scratch, "model")).mkdir()
        _copy_other_files(model, options.get("revision"), fresh)
        described = {
            "dtype": str(dtype).removeprefix("torch."),
            "quantization_config": {"quant_method": method, "format": FORMAT},
        }
        original = json.loads((fresh / "config.json").read_bytes())
        original.pop("torch_dtype", None)
        (fresh / "config.json").write_text(json.dumps(original | described, indent=2) + "\n")
        weights = progress(plan.read(), plan.count)
        _write_shards(
            (
                Quantized.of(name, x.to(dtype), plan.types[name]).stored() if name in plan.types else (name, x)
                for name, x in weights
            ),
            fresh,
        )
        folder.mkdir()  # This fails if another has taken the name meanwhile.
        fresh.rename(folder)


def _copy_other_files(model: str, revision: str | None, folder: Path) -> None:
    patterns: Any = {"allow_patterns": _OTHER_FILES, "ignore_patterns": _NOT_COPIED}
    source = Path(model if Path(model).is_dir() else snapshot_download(model, revision=revision, **patterns))
    for name in filter_repo_objects([str(x.relative_to(source)) for x in source.rglob("*") if x.is_file()], **patterns):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)


def _write_shards(weights: Weights, folder: Path) -> None:
    shard: dict[str, Tensor] = {}
    files: dict[str, str] = {}

    def write() -> None:
        name = f"model-{len(set(files.values())) + 1:05}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        shutil.copymode(folder / "config.json", folder / name)  # safetensors lets only the owner read it.
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, tensor in weights:
        if shard and sum(x.nbytes for x in shard.values()) + tensor.nbytes > _SHARD_BYTES:
            write()
        shard[name] = tensor.clone(memory_format=torch.contiguous_format)
    write()
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files}, indent=2) + "\n"
    )
