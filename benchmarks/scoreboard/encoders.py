"""A contestant on a board of encoders. It may run in a peer's environment, so it imports only what it is asked to.

python -m benchmarks.scoreboard.encoders MODEL FOLDER RUNNER DTYPE
"""

import importlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy

from benchmarks.turns import answer_turns

# These are in inputs a second.
ONE, BATCH, PADDED = "One input", "A batch", "A padded batch"
# This is one less the lowest cosine between an input's result and that of eager PyTorch in float32.
ERROR = "Error, millionths"

_SAMPLE_SECONDS = 0.4

Inputs = dict[str, Any]
Encoder = Callable[[Inputs], Any]


def load_model(name: str) -> Any:
    import transformers

    if name.startswith("cross-encoder"):
        return transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    return transformers.AutoModel.from_pretrained(name, add_pooling_layer=False).eval()


def _torch(name: str, runner: str, dtype: str) -> Encoder:
    import torch
    from torch._inductor import config

    import cpu_ops
    from cpu_ops._cli.timing.roofline import claim_cores

    claim_cores()
    model = load_model(name)
    if runner == "cpu_ops":
        cpu_ops.optimize(model, quantize=None if dtype == "float32" else dtype)
    else:
        importlib.import_module("zentorch" if runner == "zentorch" else "torch")
        torch.set_grad_enabled(False)
        config.freezing = True
        model = torch.compile(model, backend=runner, dynamic=False)  # A graph for each shape is its best case.
    return lambda inputs: model(**{key: torch.from_numpy(x) for key, x in inputs.items()})[0]


def _onnxruntime(name: str, path: Path, dtype: str) -> Encoder:
    import onnxruntime
    from onnxruntime import quantization
    from onnxruntime.transformers import optimizer

    own = path.with_name("onnxruntime.onnx")
    optimizer.optimize_model(str(path), "vit" if "vit" in name else "bert", opt_level=0).save_model_to_file(str(own))
    if dtype == "int8":
        quantization.quantize_dynamic(own, own, per_channel=True, extra_options={"DefaultTensorType": 1})
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(own, options)
    return lambda inputs: session.run(None, inputs)[0]


def _openvino(path: Path, dtype: str, samples: list[Inputs]) -> Encoder:
    import openvino

    model = openvino.Core().read_model(path)
    if dtype == "int8":
        import nncf

        model = nncf.quantize(model, nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER)
    # Where the CPU has bfloat16 instructions, its default is to round to that.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0))}
    compiled = openvino.compile_model(model, "CPU", settings)
    return lambda inputs: compiled(inputs, share_outputs=True)[0]


def _inputs_a_second(encode: Encoder, inputs: Inputs) -> float:
    rows = len(encode(inputs))
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SAMPLE_SECONDS:
        encode(inputs)
        calls += 1
    return calls * rows / elapsed


def _error(actual: Any, expected: Any, inputs: Inputs) -> float:
    """An input's result is the mean of its tokens' states. The scores of a reranker's batch count as one result."""

    def pooled(x: Any) -> Any:
        x = numpy.asarray(x, dtype="float64")
        x = (x * inputs.get("attention_mask", numpy.ones(1))[..., None]).sum(1) if x.ndim == 3 else x.T
        return x / numpy.linalg.norm(x, axis=1, keepdims=True)

    return 1e6 * (1 - float((pooled(actual) * pooled(expected)).sum(1).min()))


def main(name: str, folder: str, runner: str, dtype: str) -> None:
    files = {workload: Path(folder, f"{workload}.npz") for workload in (ONE, BATCH, PADDED)}
    workloads = {workload: dict(numpy.load(file)) for workload, file in files.items() if file.exists()}
    expected = {workload: inputs.pop("expected") for workload, inputs in workloads.items()}
    if runner == "onnxruntime":
        encode = _onnxruntime(name, Path(folder, "model.onnx"), dtype)
    elif runner == "openvino":
        encode = _openvino(Path(folder, "model.onnx"), dtype, list(workloads.values()))
    else:
        encode = _torch(name, runner, dtype)
    error = max(_error(encode(inputs), expected[workload], inputs) for workload, inputs in workloads.items())

    def measure() -> dict[str, float]:
        return {workload: _inputs_a_second(encode, inputs) for workload, inputs in workloads.items()} | {
            ERROR: round(error, 1)
        }

    measure()
    answer_turns(measure)


if __name__ == "__main__":
    main(*sys.argv[1:])
