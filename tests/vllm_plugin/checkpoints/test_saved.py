"""`cpu-ops quantize`, and serving what it saves."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import cpu_ops
from cpu_ops._cli import main
from cpu_ops._runtime.library import use_isa
from tests.vllm_plugin.engine import generate, in_engine, some_prompts
from tests.vllm_plugin.layers import test_hybrids
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_models import build

SLOW = pytest.mark.slow
SHAPE = {"intermediate_size": 144, "vocab_size": 250}  # vLLM pads the vocabulary.
EAGER = {"enforce_eager": True, "max_model_len": 256}
WEIGHTS = "model-00001.safetensors"


def _run_command(arguments, fails):
    from cpu_ops._vllm_plugin.checkpoints.saved import writing

    def full_disk(*_):
        raise OSError("No space left on device")

    writing.save_file = full_disk if fails else writing.save_file
    with use_isa(cpu_ops.available_isas()[-2:][0]):
        return {"status": main(["quantize", *arguments])}


def quantize(model, folder, method="cpu_int4", fails=False):
    """On the oldest ISA that has FMA, which may not be the one that serves it."""
    return in_process(_run_command, [str(model), str(folder), "--to", method], fails)


def prompts():
    return [[token % 250 for token in prompt] for prompt in some_prompts()]


@pytest.mark.parametrize(
    ("family", "method", "changes"),
    [
        ("phi3", "cpu_int4", SHAPE),  # Its checkpoint has Q, K and V as one tensor, which gets two types.
        ("granitemoe", "cpu_int8", SHAPE),
        pytest.param("llama", "cpu_int12", SHAPE | {"tie_word_embeddings": True}, marks=SLOW),
        pytest.param(
            "qwen2_moe",
            "cpu_int4",
            SHAPE | {"moe_intermediate_size": 48, "shared_expert_intermediate_size": 64},
            marks=SLOW,
        ),
        pytest.param("deepseek_v3", "cpu_int4", {}, marks=SLOW),
        pytest.param("gpt2", "cpu_int4", {}, marks=SLOW),  # Its weights are transposed, and so stay plain in the file.
        pytest.param("gpt_oss", "cpu_int4", {}, marks=SLOW),
        pytest.param("hybrid", "cpu_int4", {}, marks=SLOW),
    ],
)
def test_it_serves_with_no_flag_and_the_bits_of_quantising_at_load(family, method, changes, tmp_path):
    model = test_hybrids.build("granitemoehybrid") if family == "hybrid" else build(family, **changes)
    model.bfloat16().save_pretrained(tmp_path / "plain")
    assert quantize(tmp_path / "plain", tmp_path / "saved", method).status == 0
    batch = prompts()
    expected = in_engine(generate, tmp_path / "plain", batch, quantization=method, **EAGER)
    assert in_engine(generate, tmp_path / "saved", batch, **EAGER).steps == expected.steps
    plain = [name for name, x in load_file(tmp_path / "saved" / WEIGHTS).items() if x.dim() > 1]
    assert not changes or all(name.endswith(("router.weight", "layer.weight", "gate.weight")) for name in plain), plain


@SLOW
def test_ranks_share_whole_blocks_or_refuse(tmp_path):
    for name, width in (("wide", 512), ("narrow", 96)):
        build("qwen3", hidden_size=width, head_dim=width // 4, intermediate_size=2 * width).save_pretrained(
            tmp_path / name
        )
        quantize(tmp_path / name, tmp_path / f"{name}-saved")
    options, batch = EAGER | {"tensor_parallel_size": 2, "env": {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}}, prompts()
    expected = in_engine(generate, tmp_path / "wide", batch, quantization="cpu_int4", **options)
    assert in_engine(generate, tmp_path / "wide-saved", batch, **options).steps == expected.steps
    assert "columns, but each rank needs" in in_engine(generate, tmp_path / "narrow-saved", batch, **options).log


def test_it_never_overwrites_and_leaves_nothing_behind(tmp_path, capsys):
    build("qwen3").save_pretrained(tmp_path / "plain")
    assert main(["quantize", str(tmp_path / "plain"), str(tmp_path), "--to", "cpu_int4"]) == 2
    assert "exists; name a new folder" in capsys.readouterr().err
    result = quantize(tmp_path / "plain", tmp_path / "saved", fails=True)
    assert (result.status, result.log.splitlines()[-1]) == (2, "cpu-ops: No space left on device")
    assert list(tmp_path.iterdir()) == [tmp_path / "plain"]


def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path):
    build("qwen3").save_pretrained(tmp_path / "plain")
    quantize(tmp_path / "plain", saved := tmp_path / "saved")
    assert "is quantised already, with cpu_int4" in quantize(saved, tmp_path / "again").log

    tensors = load_file(saved / WEIGHTS)
    save_file({name: x[:-1].clone() if x.dtype == torch.uint8 else x for name, x in tensors.items()}, saved / WEIGHTS)
    assert "is damaged: it does not have the rows and bytes" in in_engine(generate, saved, prompts(), **EAGER).log

    config = json.loads((saved / "config.json").read_text())
    config["quantization_config"]["format"] += 1
    (saved / "config.json").write_text(json.dumps(config))
    assert "upgrade cpu-ops" in in_engine(generate, saved, prompts(), **EAGER).log
