"""Times steps with LoRA adapters of rank 16 on every linear layer. An engine with no LoRA takes turns with it."""

import argparse
import json
import os
import shlex
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.engine import prefill
from benchmarks.turns import answer_turns, compare
from cpu_ops._cli.timing.server import LOOPBACK_ONLY, NO_SPECULATION

RANK, ADAPTERS, STEPS = 16, 4, 24


def _save_adapter(model: str, folder: Path) -> None:
    import torch
    import transformers
    from safetensors.torch import save_file

    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model))
    layers = {name: layer for name, layer in skeleton.named_modules() if name.endswith("_proj")}
    tensors = {}
    for name, layer in layers.items():
        tensors[f"base_model.model.{name}.lora_A.weight"] = torch.randn(RANK, layer.in_features) / 100
        tensors[f"base_model.model.{name}.lora_B.weight"] = torch.randn(layer.out_features, RANK) / 100
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": sorted({name.split(".")[-1] for name in layers})}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def _run_contestant(model: str, adapter: str, quantization: str | None) -> None:
    os.environ.update(LOOPBACK_ONLY | NO_SPECULATION, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    import vllm
    from vllm.lora.request import LoRARequest

    options: Any = {"enable_prefix_caching": False, "kv_cache_memory_bytes": 1 << 30, "max_model_len": 1024}
    options |= {"enable_lora": True, "max_loras": ADAPTERS, "max_lora_rank": RANK} if adapter else {}
    llm = vllm.LLM(model, skip_tokenizer_init=True, **options | {"quantization": quantization})

    def measure() -> dict[str, float]:
        adapters = [LoRARequest(str(i % ADAPTERS), 1 + i % ADAPTERS, adapter) for i in range(16)] if adapter else None
        start = time.perf_counter()
        decode = prefill(llm, 1, 512, 1, adapters)
        prefill_seconds = time.perf_counter() - start
        decode()
        return {
            "Decode of 1, ms": 1e3 * prefill(llm, 1, 32, STEPS, adapters)(),
            f"Decode of 16 with {ADAPTERS} adapters, ms": 1e3 * prefill(llm, 16, 32, STEPS, adapters)(),
            "Prefill of 512, ms": 1e3 * prefill_seconds,
        }

    measure()
    answer_turns(measure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--contest-with-adapter", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contest_with_adapter is not None:
        _run_contestant(arguments.model, arguments.contest_with_adapter, arguments.quantization)
        return
    with tempfile.TemporaryDirectory() as folder:
        _save_adapter(arguments.model, Path(folder))
        command = shlex.join([sys.executable, "-m", "benchmarks.lora", *sys.argv[1:], "--contest-with-adapter"])
        compare({"With adapters": f"{command} {folder}", "Without LoRA": f"{command} ''"}, arguments.rounds)


if __name__ == "__main__":
    main()
