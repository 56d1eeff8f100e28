"""Makes GGUF files of a checkpoint with llama.cpp's own converter and quantiser, and runs llama.cpp's programs."""

import subprocess
import sys
from pathlib import Path

import gguf
from huggingface_hub import snapshot_download
from transformers import AutoConfig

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


def _split_projections(source: Path, target: Path) -> None:
    """The newest converter merges some of Qwen3.5's projections. ik_llama.cpp reads only files that have them apart."""
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    gate_rows, writer = (
        reader.fields[f"{architecture}.ssm.inner_size"].contents(),
        gguf.GGUFWriter(target, architecture),
    )
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        name, rows, parts = tensor.name, tensor.data, {tensor.name: tensor.data}
        if "attn_qkv_gate" in name:
            parts = {name.replace("_gate", ""): rows[:-gate_rows], name.replace("_qkv", ""): rows[-gate_rows:]}
        elif "ssm_beta_alpha" in name:
            parts = {
                name.replace("_alpha", ""): rows[: len(rows) // 2],
                name.replace("_beta", ""): rows[len(rows) // 2 :],
            }
        for part, data in parts.items():
            writer.add_tensor(part, data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make(checkout: Path, model: str, kind: str) -> Path:
    """`kind` is one of FLOAT_TYPES, or a name that llama-quantize takes, such as Q4_K_M."""
    path = _FOLDER / f"{Path(model).name}-{kind}.gguf"
    if not path.exists():
        _FOLDER.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".unfinished")
        if kind in FLOAT_TYPES:
            command = [sys.executable, checkout / "convert_hf_to_gguf.py", checkpoint(model), "--outtype", kind.lower()]
            if AutoConfig.from_pretrained(checkpoint(model)).model_type.startswith("qwen3_5"):
                merged = path.with_suffix(".merged")
                output_of(*command, "--outfile", merged, "--no-mtp")  # Transformers saves no head.
                _split_projections(merged, unfinished)
                merged.unlink()
            else:
                output_of(*command, "--outfile", unfinished)
        else:
            output_of(checkout / "build/bin/llama-quantize", make(checkout, model, "BF16"), unfinished, kind)
        unfinished.rename(path)
    return path
