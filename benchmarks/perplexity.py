"""Measures a model's perplexity in each quantised format, through vLLM, on the help texts that ship with Python."""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.quantize import formats, quantize
from benchmarks.server import LOOPBACK_ONLY

CACHES = ("fp8_e4m3", "fp8_e5m2")
WINDOW = 512


def _measure(model: str, cache: Any, windows: int) -> float:
    os.environ.update(LOOPBACK_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    import vllm

    llm = vllm.LLM(
        model, enforce_eager=True, kv_cache_dtype=cache, kv_cache_memory_bytes=1 << 28, max_model_len=2 * WINDOW
    )
    texts = (llm.get_tokenizer().encode(topics[name]) for name in sorted(topics))
    prompts = [tokens[:WINDOW] for tokens in texts if len(tokens) >= WINDOW][:windows]
    outputs: Any = llm.generate(prompts, vllm.SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    logprobs = [
        step[token].logprob
        for output in outputs
        for token, step in zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    ]
    return math.exp(-sum(logprobs) / len(logprobs))


def main() -> None:
    names = ["bfloat16", *CACHES, *formats(0)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="+", choices=names, metavar="FORMAT", help=", ".join(names))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=8, help=f"texts of {WINDOW} tokens")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for name in arguments.formats:
        if arguments.inside:
            print(f"{_measure(arguments.model, name if name in CACHES else 'auto', arguments.windows):.2f}")
            continue
        with tempfile.TemporaryDirectory() as folder:
            if name in formats(0):
                quantize(arguments.model, Path(folder), [name])
            flags = ["--model", folder if name in formats(0) else arguments.model, "--windows", str(arguments.windows)]
            output = subprocess.check_output([sys.executable, "-m", __spec__.name, "--inside", name, *flags], text=True)
        print(f"Perplexity of {name}:", *(line for line in output.splitlines() if line[:1].isdigit()), flush=True)


if __name__ == "__main__":
    main()
