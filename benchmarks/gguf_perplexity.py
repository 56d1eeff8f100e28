"""Measures the size and perplexity of a model's GGUF files and of quantising at load, beside llama.cpp's.

The method is llama-perplexity's: a text is cut into windows, and the second half of each is scored. The text is the
help that ships with Python.

python -m benchmarks.gguf_perplexity --llama-cpp CHECKOUT bfloat16 cpu_int8 cpu_int4 Q8_0 Q4_K_M Q4_0
"""

import argparse
import math
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from tokenizers import Tokenizer

from benchmarks import gguf_files
from benchmarks.server import LOOPBACK_ONLY

WINDOW = 512
TEXT = "\n".join(topics[name][:1500] for name in sorted(topics))
FROM_CHECKPOINT = {"bfloat16": None, "cpu_int8": "cpu_int8", "cpu_int4": "cpu_int4"}


def _weight_bytes(model: Any) -> int:
    from cpu_ops._vllm_plugin.layers.base import parts_by_weight

    return sum(weight.nbytes for weight in (*parts_by_weight(model), *model.parameters()))


def _windows(model: str, count: int) -> list[list[int]]:
    """It reads tokenizer.json itself, since Transformers splits SmolLM2's digits otherwise than that and llama.cpp."""
    tokenizer = Tokenizer.from_file(str(gguf_files.checkpoint(model) / "tokenizer.json"))
    tokens, start = tokenizer.encode(TEXT).ids, tokenizer.encode("").ids  # A BOS token, if any, starts every window.
    if len(tokens) < count * WINDOW:
        raise ValueError(f"the text has only {len(tokens) // WINDOW} windows")
    return [start + tokens[i * WINDOW + len(start) : (i + 1) * WINDOW] for i in range(count)]


def _ours(model: str, quantization: str | None, windows: list[list[int]]) -> tuple[int, float]:
    """Returns the bytes of the weights in memory, and the perplexity."""
    os.environ.update(LOOPBACK_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    import vllm

    options: Any = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 28, "max_model_len": 2 * WINDOW}
    llm = vllm.LLM(model, max_num_batched_tokens=WINDOW, **options | {"quantization": quantization})
    outputs: Any = llm.generate(windows, vllm.SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    logprobs = [
        output.prompt_logprobs[i][output.prompt_token_ids[i]].logprob
        for output in outputs
        for i in range(WINDOW // 2 + 1, WINDOW)
    ]
    return llm.apply_model(_weight_bytes)[0], math.exp(-sum(logprobs) / len(logprobs))


def _llama_cpp(checkout: Path, file: Path, windows: int) -> str:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
        print(TEXT, file=text, flush=True)
        flags = ("--model", file, "--file", text.name, "--ctx-size", WINDOW, "--chunks", windows, "--no-escape")
        output = gguf_files.output_of(checkout / "build/bin/llama-perplexity", *flags)
    return f"{float(re.findall(r'Final estimate: PPL = ([0-9.]+)', output)[0]):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="+", help=f"{', '.join(FROM_CHECKPOINT)}, or a type of GGUF file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens")
    parser.add_argument("--llama-cpp", type=Path, metavar="CHECKOUT", help="with llama-quantize and llama-perplexity")
    arguments = parser.parse_args()
    if set(arguments.formats) - set(FROM_CHECKPOINT) and not arguments.llama_cpp:
        parser.error("a GGUF file needs --llama-cpp")

    windows = _windows(arguments.model, arguments.windows)
    print("| Format | MB in memory | Perplexity | MB in the file | Perplexity in llama.cpp |\n|---|---|---|---|---|")
    for name in arguments.formats:
        file = None if name in FROM_CHECKPOINT else gguf_files.make(arguments.llama_cpp, arguments.model, name)
        # vLLM changes its process for good, so each engine gets a new one.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            model = str(file or arguments.model)
            size, ours = process.submit(_ours, model, FROM_CHECKPOINT.get(name), windows).result()
        peer = (
            f"{file.stat().st_size / 1e6:.1f} | {_llama_cpp(arguments.llama_cpp, file, arguments.windows)}"
            if file
            else "|"
        )
        print(f"| {name} | {size / 1e6:.1f} | {ours:.3f} | {peer} |", flush=True)


if __name__ == "__main__":
    main()
