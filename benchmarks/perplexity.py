"""Measures the size, perplexity and KL divergence of a model in each format, through vLLM, beside llama.cpp's.

The method is llama-perplexity's: a text is cut into windows, and the second half of each is scored. The text is the
help that ships with Python. The KL divergence is from the first format that is named.

python -m benchmarks.perplexity --llama-cpp CHECKOUT float32 bfloat16 cpu_int12 cpu_int4 W8A8 fp8_e4m3 Q4_K_M
"""

import argparse
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from tokenizers import Tokenizer

from benchmarks import gguf_files, quantize
from cpu_ops._cli.timing.server import LOOPBACK_ONLY

WINDOW = 512
TEXT = "\n".join(topics[name][:1500] for name in sorted(topics))

# The formats that are options of the engine.
OPTIONS: dict[str, dict[str, Any]] = {
    **{dtype: {"dtype": dtype} for dtype in ("float32", "bfloat16")},
    **{name: {"quantization": name} for name in ("cpu_int12", "cpu_int8", "cpu_int4")},
    **{name: {"kv_cache_dtype": name} for name in ("fp8_e4m3", "fp8_e5m2")},
}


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


def _ours(model: str, options: dict[str, Any], windows: list[list[int]], first: Path) -> tuple[int, float, float]:
    """Returns the bytes of the weights in memory, the perplexity, and the mean KL divergence from the logprobs in the
    file `first`. If there is no such file, it writes its own."""
    os.environ.update(LOOPBACK_ONLY, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    import vllm

    limits: Any = {"kv_cache_memory_bytes": 1 << 28, "max_model_len": 2 * WINDOW, "max_num_batched_tokens": WINDOW}
    llm = vllm.LLM(model, enforce_eager=True, enable_prefix_caching=False, **limits | options)
    scored = []

    def keep_logits(model: Any) -> None:
        """vLLM's own way to return all logprobs makes a Python object of each."""
        compute_logits = model.compute_logits

        def kept(hidden_states: torch.Tensor) -> torch.Tensor:
            logits = compute_logits(hidden_states)
            if len(logits) >= WINDOW - 1:
                scored.append(logits[WINDOW // 2 : WINDOW - 1].float().log_softmax(-1))
            return logits

        model.compute_logits = kept

    llm.apply_model(keep_logits)
    for window in windows:
        llm.generate([window], vllm.SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    logprobs = torch.stack(scored)
    if not first.exists():
        torch.save(logprobs, first)
    pairs = zip(torch.load(first, mmap=True), logprobs, strict=True)
    divergence = torch.stack([(exact.exp() * (exact - ours)).sum(-1) for exact, ours in pairs]).mean()
    perplexity = (-logprobs.gather(2, torch.tensor(windows)[:, WINDOW // 2 + 1 :, None]).mean()).exp()
    return llm.apply_model(_weight_bytes)[0], perplexity.item(), divergence.item()


def _llama_cpp(checkout: Path, file: Path, windows: int) -> str:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
        print(TEXT, file=text, flush=True)
        flags = ("--model", file, "--file", text.name, "--ctx-size", WINDOW, "--chunks", windows, "--no-escape")
        output = gguf_files.output_of(checkout / "build/bin/llama-perplexity", *flags)
    return f"{float(re.findall(r'Final estimate: PPL = ([0-9.]+)', output)[0]):.3f}"


def _row(name: str, windows: list[list[int]], arguments: argparse.Namespace, scratch: Path) -> str:
    model, file = arguments.model, None
    if name in quantize.formats(0):
        quantize.quantize(model, scratch / name, [name])
        model = str(scratch / name)
    elif name not in OPTIONS:
        file = gguf_files.make(arguments.llama_cpp, model, name)
    # vLLM changes its process for good, so each engine gets a new one.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        run = process.submit(_ours, str(file or model), OPTIONS.get(name, {}), windows, scratch / "first.pt")
        size, perplexity, divergence = run.result()
    peer = f"{file.stat().st_size / 1e6:.1f} | {_llama_cpp(arguments.llama_cpp, file, len(windows))}" if file else "|"
    return f"| {name} | {size / 1e6:.1f} | {perplexity:.3f} | {1000 * divergence:.3f} | {peer} |"


def main() -> None:
    names = [*OPTIONS, *quantize.formats(0)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("formats", nargs="+", help=f"{', '.join(names)}, or a type of GGUF file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens")
    parser.add_argument("--llama-cpp", type=Path, metavar="CHECKOUT", help="with llama-quantize and llama-perplexity")
    arguments = parser.parse_args()
    if set(arguments.formats) - set(names) and not arguments.llama_cpp:
        parser.error("a GGUF file needs --llama-cpp")

    windows = _windows(arguments.model, arguments.windows)
    print("| Format | MB in memory | Perplexity | KL, in thousandths | MB in the file | Perplexity in llama.cpp |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.formats:
            print(_row(name, windows, arguments, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
