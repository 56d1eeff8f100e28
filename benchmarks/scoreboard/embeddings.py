"""The boards of encoders, in float32 and in int8. Each contestant has a process of its own."""

import shlex
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy
import torch

from benchmarks import turns
from benchmarks.scoreboard import encoders
from benchmarks.scoreboard.report import OURS, Board

MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": 24,  # The rows of its batches.
    "cross-encoder/ms-marco-MiniLM-L6-v2": 24,
    "google-bert/bert-base-uncased": 12,
    "google/vit-base-patch16-224": 6,
}


def passages() -> list[str]:
    """English prose of mixed lengths, from Python's own reference manual."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    return [x for x in dict.fromkeys(paragraphs) if 80 < len(x) < 900 and x[0].isupper()]


def _images(count: int) -> dict[str, Any]:
    """Crops of scikit-learn's two sample photographs."""
    from sklearn.datasets import load_sample_images

    photographs = load_sample_images().images
    crops = [photographs[i % 2][25 * i : 25 * i + 224, 50 * i : 50 * i + 224] for i in range(count)]
    return {"pixel_values": (numpy.stack(crops).transpose(0, 3, 1, 2) / 127.5 - 1).astype("float32", order="C")}


def _workloads(model: str) -> dict[str, dict[str, Any]]:
    from transformers import AutoTokenizer

    rows = MODELS[model]
    if "vit" in model:
        return {encoders.ONE: _images(1), encoders.BATCH: _images(rows)}
    tokenizer, texts = AutoTokenizer.from_pretrained(model), passages()

    def tokens(texts: list[str], most: int) -> dict[str, Any]:
        return dict(tokenizer(texts, padding=True, truncation=True, max_length=most, return_tensors="np"))

    return {
        encoders.ONE: tokens(texts[:1], 14),
        encoders.BATCH: tokens([" ".join(texts[8 * i : 8 * i + 8]) for i in range(rows)], 100),
        encoders.PADDED: tokens(texts[200 : 200 + rows], 128),
    }


def _prepare(name: str, folder: Path, *, needs_onnx: bool) -> None:
    """Saves each workload's inputs and float32 results, and the model as ONNX."""
    model = encoders.load_model(name)
    for workload, inputs in _workloads(name).items():
        tensors = {key: torch.from_numpy(x) for key, x in inputs.items()}
        numpy.savez(folder / f"{workload}.npz", expected=model(**tensors)[0].detach().numpy(), **inputs)
    if needs_onnx:
        names: list[str] = [x for x in ("input_ids", "attention_mask", "token_type_ids", "pixel_values") if x in inputs]
        axes = {x: {0: "rows"} if x == "pixel_values" else {0: "rows", 1: "tokens"} for x in names}
        model.set_attn_implementation("eager")  # ONNX Runtime's fusions know that form.
        example = tuple(tensors[x] for x in names)
        torch.onnx.export(
            _Positional(model, names).eval(),
            example,
            folder / "model.onnx",
            dynamo=False,
            input_names=names,
            dynamic_axes=axes,
            opset_version=17,
        )


class _Positional(torch.nn.Module):
    def __init__(self, model: Any, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Any) -> Any:
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def measure(model: str, dtype: str, peers_python: Path | None, rounds: int) -> Board:
    """`dtype` is "float32" or "int8". We run the first in int12 too."""
    ours = [dtype, "int12"] if dtype == "float32" else [dtype]
    runners = {f"{OURS}, {kind}": (sys.executable, "cpu_ops", kind) for kind in ours}
    if dtype == "float32":
        runners |= {name: (sys.executable, name.lower(), dtype) for name in ("Inductor", "zentorch")}
    if peers_python:
        names = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino"}
        runners |= {name: (str(peers_python), runner, dtype) for name, runner in names.items()}
    with tempfile.TemporaryDirectory() as folder:
        _prepare(model, Path(folder), needs_onnx=bool(peers_python))
        commands = {
            name: shlex.join([python, "-m", encoders.__name__, model, folder, *words])
            for name, (python, *words) in runners.items()
        }
        return turns.sample(commands, rounds)
