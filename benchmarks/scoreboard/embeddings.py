"""The board of embeddings: all-MiniLM-L6-v2 in float32, each contestant in a process of its own."""

import shlex
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks import turns
from benchmarks.scoreboard.report import OURS, Board

TITLE = "all-MiniLM-L6-v2, float32"


def measure(peers_python: Path | None, rounds: int) -> Board:
    ours = (sys.executable, "sentence-transformers/all-MiniLM-L6-v2")
    runners = {f"{OURS}, compiled": (*ours, "cpu_ops"), "Eager PyTorch": (*ours, "eager")}
    if peers_python:
        theirs = (str(peers_python), hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
        runners |= {"ONNX Runtime": (*theirs, "onnxruntime"), "OpenVINO": (*theirs, "openvino")}
    commands = {
        name: shlex.join([python, "-m", "benchmarks.scoreboard.encoders", *words])
        for name, (python, *words) in runners.items()
    }
    return turns.sample(commands, rounds)
