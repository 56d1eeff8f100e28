"""vLLM's methods that read or write a model's parameters see the weights that we have packed."""

import hashlib
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.vllm_plugin.checkpoints.test_checkpoints import write
from tests.vllm_plugin.engine import assert_logprobs_match, generate, generate_and_count, in_engine, some_prompts
from tests.vllm_plugin.test_models import build

EAGER = {"dtype": "float32", "enforce_eager": True, "enable_prefix_caching": False}
SHARD = "model-rank-0-part-0.safetensors"


def save_reset_and_restore(llm, prompts, folder):
    (checksums,) = llm.collective_rpc("compute_weight_checksums")
    llm.collective_rpc("save_sharded_state", kwargs={"path": str(folder)})
    after_saving = generate_and_count(llm, prompts)
    llm.collective_rpc("reset_weights")
    after_resetting = generate(llm, prompts)["steps"]
    (zeros,) = llm.collective_rpc("compute_weight_checksums")
    saved = [(name, x) for name, x in load_file(folder / SHARD).items() if not name.endswith("_scale")]
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": saved, "is_checkpoint_format": False})
    return generate_and_count(llm, prompts) | {
        "checksums": checksums,
        "checksums_of_zeros": zeros,
        "after_saving": after_saving,
        "after_resetting": after_resetting,
    }


def digest(tensor):
    return hashlib.sha256(tensor.numpy()).hexdigest()


# gpt-oss has experts with biases and interleaved rows. Their width is no multiple of a panel, so they are padded too.
@pytest.mark.parametrize(("family", "tied"), [("qwen2", True), ("gpt_oss", False)])
def test_float_weights_are_saved_summed_reset_and_written(family, tied, tmp_path):
    model, prompts = build(family, tie_word_embeddings=tied), some_prompts()
    model.save_pretrained(tmp_path / "plain")
    shutil.copytree(tmp_path / "plain", tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    result = in_engine(save_reset_and_restore, tmp_path / "plain", prompts, tmp_path / "sharded", **EAGER)

    assert_logprobs_match(model, result, 2e-4)
    assert result.after_saving["steps"] == result.steps
    assert result.after_saving["plain_weights"] == result.plain_weights == (0 if tied else 256 * 96)
    uniform = pytest.approx(-torch.tensor(256).log().item())
    assert all(logprob == uniform for steps in result.after_resetting for _, logprob in steps)
    saved = [x for x in load_file(tmp_path / "sharded" / SHARD).values() if x.dim() > 0]
    assert set(result.checksums.values()) == {digest(x) for x in saved}
    assert set(result.checksums_of_zeros.values()) == {digest(torch.zeros_like(x)) for x in saved}
    loaded = in_engine(generate, tmp_path / "sharded", prompts, load_format="sharded_state", **EAGER)
    assert loaded.steps == result.steps


def reload(llm, prompts, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
    return generate_and_count(llm, prompts)


def test_reloading_directly(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", "direct")
    for name in ("old", "new"):
        model = build("granitemoe", tie_word_embeddings=True)
        model.save_pretrained(tmp_path / name)
    result = in_engine(reload, tmp_path / "old", some_prompts(), tmp_path / "new", **EAGER)
    assert_logprobs_match(model, result, 2e-4)
    assert result.plain_weights == 0


def errors_of_each_call(llm, prompts, folder):
    calls = {
        "save_sharded_state": {"path": str(folder)},
        "save_tensorized_model": {"tensorizer_config": SimpleNamespace(tensorizer_uri=str(folder / "model.tensors"))},
        "compute_weight_checksums": {},
        "reset_weights": {},
        "reload_weights": {
            "weights_iterator": [("model.norm.weight", torch.zeros(256))],
            "is_checkpoint_format": False,
        },
    }
    errors = {}
    for name, arguments in calls.items():
        with pytest.raises(ValueError, match="cpu-ops") as caught:
            llm.collective_rpc(name, kwargs=arguments)
        errors[name] = str(caught.value)
    return generate(llm, prompts) | {"errors": errors}


def test_quantised_weights_are_refused_before_anything_is_written(tmp_path):
    model, out = write("awq", tmp_path), tmp_path / "out"
    out.mkdir()
    result = in_engine(errors_of_each_call, tmp_path, some_prompts(), out, **EAGER | {"dtype": "float16"})
    for name, error in result.errors.items():
        assert error.startswith(f"cpu-ops does not serve {name}")
        assert "model.layers.0.self_attn.qkv_proj is quantised" in error
    assert list(out.iterdir()) == []
    assert_logprobs_match(model, result, 0.03)


def test_weight_transfer_is_refused_at_start_up(tmp_path):
    build("qwen2").save_pretrained(tmp_path)
    log = in_engine(generate, tmp_path, [], weight_transfer_config={"backend": "nccl"}, **EAGER).log
    assert "cpu-ops does not serve --weight-transfer-config" in log
