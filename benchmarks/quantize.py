"""Quantises a model with llmcompressor, which needs an environment of its own. The tests use it too.

python -m benchmarks.quantize MODEL FOLDER FORMAT...

Given several formats, it assigns them to the decoder layers in rotation. Weights are rounded to nearest, so only
formats with static activation scales need calibration data.
"""

import argparse
import copy
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[1]
_ENVIRONMENT = _ROOT / "build/llmcompressor"

_INT8_BY_ROW = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
_INT8_STATIC = {"num_bits": 8, "type": "int", "strategy": "tensor"}
_FLOAT8 = {"num_bits": 8, "type": "float"}


def formats(group: int) -> dict[str, tuple[dict[str, Any], dict[str, Any] | None]]:
    """For each format, llmcompressor's arguments for the weights and for the activations. `group` is the group size."""
    by_channel, by_group = {"num_bits": 8, "strategy": "channel"}, {"strategy": "group", "group_size": group}
    return {
        "W8A8": (by_channel, _INT8_BY_ROW),
        "W8A8-asymmetric": (by_channel, _INT8_BY_ROW | {"symmetric": False}),
        "W8A8-static": ({"num_bits": 8, "strategy": "tensor"}, _INT8_STATIC),
        "W8A8-static-asymmetric": (by_channel, _INT8_STATIC | {"symmetric": False}),
        "W8A16": (by_channel, None),
        "W8A16-groups": ({"num_bits": 8, **by_group}, None),
        "W4A16": ({"num_bits": 4, **by_group}, None),
        "W4A16-asymmetric": ({"num_bits": 4, "symmetric": False, **by_group}, None),
        "W4A8": ({"num_bits": 4, **by_group}, _INT8_BY_ROW),
        "FP8-tensor": (_FLOAT8 | {"strategy": "tensor"}, _FLOAT8 | {"strategy": "tensor"}),
        "FP8-channel": (_FLOAT8 | {"strategy": "channel"}, _FLOAT8 | {"strategy": "token", "dynamic": True}),
        "FP8-weights": (_FLOAT8 | {"strategy": "channel"}, None),
        "FP8-block": (
            _FLOAT8 | {"strategy": "block", "block_structure": [group, group]},
            _FLOAT8 | by_group | {"dynamic": True},
        ),
    }


def quantize(model: str, folder: Path, names: list[str], group: int = 64) -> None:
    """Saves the quantised model in `folder`, and a dequantised copy, for reference, in `folder / "dequantized"`."""
    python, uv = _ENVIRONMENT / "bin/python", Path(sys.executable).with_name("uv")
    if not python.exists():
        subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, _ENVIRONMENT], check=True)
    subprocess.run([uv, "pip", "install", "--quiet", "--python", python, "llmcompressor~=0.15.0"], check=True)
    command = [python, "-m", "benchmarks.quantize", "--inside", "--group", str(group), model, folder, *names]
    subprocess.run(command, check=True, cwd=_ROOT, env=os.environ | {"TORCHDYNAMO_DISABLE": "1"})  # type: ignore[arg-type]


def _quantize_here(model_name: str, folder: Path, names: list[str], group: int) -> None:
    import torch
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16)
    tokenizer, plain = AutoTokenizer.from_pretrained(model_name), copy.deepcopy(model)
    groups = {}
    for i, name in enumerate(names):
        layers = "|".join(map(str, range(i, model.config.num_hidden_layers, len(names))))
        weights, inputs = formats(group)[name]
        targets = [rf"re:.*layers\.({layers})\..*_proj$"] if len(names) > 1 else ["Linear"]
        groups[name] = {"targets": targets, "weights": weights, "input_activations": inputs}
    text = tokenizer((_ROOT / "README.md").read_text(), return_tensors="pt", max_length=128, truncation=True)
    sample: Any = [dict(text)]
    is_static = any((inputs := formats(group)[name][1]) and not inputs.get("dynamic") for name in names)
    data = {"dataset": torch.utils.data.DataLoader(sample, batch_size=None), "pipeline": "basic"} if is_static else {}
    oneshot(model=model, recipe=QuantizationModifier(config_groups=groups, ignore=["lm_head"]), **data)

    for name, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            rounded = fake_quantize(layer.weight, layer.weight_scale, layer.weight_zero_point, scheme.weights)
            plain.get_submodule(name).weight.data = rounded.data
    plain.save_pretrained(folder / "dequantized")
    model.save_pretrained(folder, save_compressed=True)
    tokenizer.save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("formats", nargs="+", choices=formats(0), metavar="FORMAT", help=", ".join(formats(0)))
    parser.add_argument("--group", type=int, default=64)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if (arguments.folder / "config.json").exists():
        parser.error(f"{arguments.folder} holds a model already")
    run = _quantize_here if arguments.inside else quantize
    run(arguments.model, arguments.folder.absolute(), arguments.formats, arguments.group)


if __name__ == "__main__":
    main()
