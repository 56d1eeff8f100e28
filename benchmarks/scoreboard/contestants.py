"""Who runs on each board, and with which settings."""

import argparse
import contextlib
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig

from benchmarks import gguf_files
from benchmarks.scoreboard import llama_cpp, openvino_genai, streaming, vllm_server
from benchmarks.scoreboard.report import OURS
from cpu_ops._cli.timing.server import NO_SPECULATION, OUR_VLLM, serve
from cpu_ops._runtime.library import ops

Engine = streaming.Engine | llama_cpp.Engine


def _servers(model: str, bits: int, arguments: argparse.Namespace) -> dict[str, tuple[str, str, list[str]]]:
    """For each vLLM server: its model, its command and its flags."""
    quantization = {16: "cpu_int12", 4: "cpu_int4"}[bits]
    quantized = {f"{OURS}, {quantization}": (model, OUR_VLLM, ["--dtype", "bfloat16", "--quantization", quantization])}
    if bits == 4:
        kinds = arguments.gguf[:1] if arguments.llama_cpp else []
        files = {kind: str(gguf_files.make(arguments.llama_cpp, model, kind)) for kind in kinds}
        return quantized | {
            f"{OURS}, {kind}": (file, OUR_VLLM, ["--dtype", "bfloat16"]) for kind, file in files.items()
        }
    servers = {f"{OURS}, bfloat16": (model, OUR_VLLM, ["--dtype", "bfloat16"])} | quantized
    dtype = "bfloat16" if _multiplies_bfloat16() else "float32"
    for name, command in {"Stock vLLM": arguments.stock, "Stock vLLM with zentorch": arguments.stock_zen}.items():
        if command:
            servers[f"{name}, {dtype}"] = (model, command, vllm_server.stock_flags(dtype))
    return servers


def _multiplies_bfloat16() -> bool:
    """Without instructions for it, stock vLLM is fastest in float32, and both llama.cpps in F16."""
    return any(isa.endswith(("bf16", "mma")) for isa in ops._available_isas().split(", "))


def start(model: str, bits: int, arguments: argparse.Namespace, stack: contextlib.ExitStack) -> dict[str, Engine]:
    """Starts all the contestants, ours first. The servers stay in memory together until `stack` closes."""
    scratch, threads = Path(stack.enter_context(tempfile.TemporaryDirectory())), torch.get_num_threads()
    engines: dict[str, Engine] = {}
    for name, (served, command, flags) in _servers(model, bits, arguments).items():
        server = serve(served, [*vllm_server.FLAGS, *flags], scratch / f"{name}.log", command, NO_SPECULATION)
        engines[name] = vllm_server.Engine(stack.enter_context(server))
    if not arguments.llama_cpp:
        return engines

    for kind in arguments.gguf if bits == 4 else ["BF16" if _multiplies_bfloat16() else "F16"]:
        file = gguf_files.make(arguments.llama_cpp, model, kind)
        engines[f"llama.cpp, {kind}"] = llama_cpp.Engine(arguments.llama_cpp, file, threads)
        if "_K" in kind:  # This lets its newer kernel for K types run.
            engines[f"llama.cpp --no-repack, {kind}"] = llama_cpp.Engine(
                arguments.llama_cpp, file, threads, "--no-repack"
            )
        if arguments.ik_llama_cpp:
            engines[f"ik_llama.cpp, {kind}"] = llama_cpp.Engine(arguments.ik_llama_cpp, file, threads, "-rtr")
    # Those are the only files that it opens.
    if arguments.openvino and AutoConfig.from_pretrained(gguf_files.checkpoint(model)).model_type == "llama":
        kind = "Q4_0" if bits == 4 else "F16"
        started = openvino_genai.start(arguments.openvino, gguf_files.make(arguments.llama_cpp, model, kind), bits)
        engines[f"OpenVINO GenAI, {kind}"] = stack.enter_context(started)
    return engines
