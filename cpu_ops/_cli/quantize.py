"""Save a quantised checkpoint that `vllm serve FOLDER` takes, on any CPU."""

import argparse
import os
import signal
import sys
from pathlib import Path

from cpu_ops._cli.output import print_json, progress
from cpu_ops._vllm_plugin.checkpoints import AT_LOAD
from cpu_ops._vllm_plugin.platform import activation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a checkpoint's folder, or its name on the Hub")
    parser.add_argument("folder", type=Path, help="where to save it; this must not exist")
    parser.add_argument("--to", required=True, choices=AT_LOAD)
    parser.add_argument(
        "--dtype", default="auto", choices=("auto", "bfloat16", "float16", "float32"), help="as in vLLM"
    )
    parser.add_argument("--revision", help="as in vLLM")
    parser.add_argument("--trust-remote-code", action="store_true", help="as in vLLM")


def run(arguments: argparse.Namespace) -> int:
    folder: Path = arguments.folder.absolute()
    if os.path.lexists(folder):
        raise ValueError(f"{folder} exists; name a new folder")
    if not os.access(folder.parent, os.W_OK):
        raise ValueError(f"{folder.parent} is no folder that can be written to")
    if reason := activation.reason_to_stand_aside(activation.this_host()):
        raise ValueError(f"quantize needs vLLM on cpu-ops, but {reason}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the unfinished folder is removed.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")

    print(f"Reading {arguments.model}, to find the layers that vLLM would quantise", file=sys.stderr)
    from cpu_ops._vllm_plugin.checkpoints.gguf.arguments import names_a_file
    from cpu_ops._vllm_plugin.checkpoints.saved import writing

    if names_a_file(arguments.model):
        raise ValueError(f"{arguments.model} is a GGUF model, which vLLM serves as it is")
    options = {name: getattr(arguments, name) for name in ("dtype", "revision", "trust_remote_code")}
    writing.save(
        arguments.model, folder, arguments.to, lambda items, total: progress(items, total, "Quantising"), **options
    )

    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    if arguments.json:
        print_json({"folder": str(folder), "bytes": size})
    else:
        print(f"Saved {size / 1e9:.2f} GB. To serve it: vllm serve {folder}")
    return 0
