"""A contestant on the board of embeddings. It may run in a peer's environment, so it imports only what it is asked to.

python -m benchmarks.scoreboard.encoders MODEL RUNNER
"""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy

from benchmarks.turns import answer_turns

_BATCHES = {"One query of 14 tokens": (1, 14), "24 texts of 100 tokens": (24, 100)}
_SAMPLE_SECONDS = 0.3

Encoder = Callable[[dict[str, Any]], object]


def _transformers(name: str, compiles: bool) -> Encoder:
    import torch
    from transformers import AutoModel

    import cpu_ops
    from cpu_ops._cli.timing.roofline import claim_cores

    claim_cores()
    torch.set_grad_enabled(False)
    model = AutoModel.from_pretrained(name, add_pooling_layer=False).eval()
    if compiles:
        model = torch.compile(cpu_ops.prepack(model), backend="cpu_ops", dynamic=True)
    return lambda inputs: model(**{key: torch.from_numpy(x) for key, x in inputs.items()})


def _load(model: str, runner: str) -> Encoder:
    threads = len(os.sched_getaffinity(0))
    if runner == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(model, options)
        return lambda inputs: session.run(None, inputs)
    if runner == "openvino":
        import openvino

        # Where the CPU has bfloat16 instructions, its default is to round to that.
        return openvino.compile_model(
            model, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        )
    return _transformers(model, compiles=runner == "cpu_ops")


def _tokens_a_second(encode: Encoder, shape: tuple[int, int]) -> float:
    tokens = numpy.random.default_rng(0).integers(1000, 20000, shape)
    inputs = {
        "input_ids": tokens,
        "attention_mask": numpy.ones_like(tokens),
        "token_type_ids": numpy.zeros_like(tokens),
    }
    encode(inputs)
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < _SAMPLE_SECONDS:
        encode(inputs)
        calls += 1
    return calls * tokens.size / elapsed


def main() -> None:
    encode = _load(*sys.argv[1:])

    def measure() -> dict[str, float]:
        return {name: _tokens_a_second(encode, shape) for name, shape in _BATCHES.items()}

    measure()
    answer_turns(measure)


if __name__ == "__main__":
    main()
