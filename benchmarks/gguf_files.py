"""Makes GGUF files of a checkpoint with llama.cpp's own converter and quantiser, and runs llama.cpp's programs."""

import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

FLOAT_TYPES = ("BF16", "F16")

# Converting a large model takes minutes, so the files are kept.
_FOLDER = Path(__file__).parents[1] / "build/gguf"


def output_of(*words: object) -> str:
    """Runs a program, and returns both of its streams."""
    command = [str(word) for word in words]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout[-4000:]}")
    return done.stdout


def checkpoint(model: str) -> Path:
    return Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))


def make(checkout: Path, model: str, kind: str) -> Path:
    """`kind` is one of FLOAT_TYPES, or a name that llama-quantize takes, such as Q4_K_M."""
    path = _FOLDER / f"{Path(model).name}-{kind}.gguf"
    if not path.exists():
        _FOLDER.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".unfinished")
        if kind in FLOAT_TYPES:
            converter = checkout / "convert_hf_to_gguf.py"
            output_of(sys.executable, converter, checkpoint(model), "--outtype", kind.lower(), "--outfile", unfinished)
        else:
            output_of(checkout / "build/bin/llama-quantize", make(checkout, model, "BF16"), unfinished, kind)
        unfinished.rename(path)
    return path
