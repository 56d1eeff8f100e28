"""VLLM_BATCH_INVARIANT=1 is obeyed on our kernels, or refused at start-up."""

import pytest

from tests.vllm_plugin.checkpoints.test_checkpoints import EXPERTS, write, write_experts
from tests.vllm_plugin.engine import assert_logprobs_match, generate, generate_and_count, in_engine, some_prompts
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_models import build


@pytest.fixture(autouse=True)
def _asked(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")


def together_and_alone(llm, prompts):
    return generate_and_count(llm, prompts) | {"alone": [generate(llm, [prompt])["steps"][0] for prompt in prompts]}


def write_float(folder):
    model = build("granite")
    model.save_pretrained(folder)
    return model


WRITERS = {
    "float": write_float,
    "gptq": lambda folder: write("gptq", folder),
    "fp8 by tensor": lambda folder: write("fp8 by tensor", folder),
    "W4A16 with experts": lambda folder: write_experts(*EXPERTS["W4A16"], folder),
}


@pytest.mark.parametrize("name", WRITERS)
def test_an_uncompiled_model_gives_the_same_bits_in_any_batch(name, tmp_path):
    model = WRITERS[name](tmp_path)
    options = {"dtype": "float16", "enforce_eager": True, "enable_prefix_caching": False}
    result = in_engine(together_and_alone, tmp_path, some_prompts(), **options)
    assert_logprobs_match(model, result, 0.03)
    assert result.alone == result.steps
    assert result.plain_weights == model.get_input_embeddings().weight.numel()


def _configure(folder, options):
    from vllm.engine.arg_utils import EngineArgs

    EngineArgs(str(folder), dtype="float32", skip_tokenizer_init=True, **options).create_engine_config()
    return {}


@pytest.mark.parametrize(
    ("provider", "options", "cause"),
    [
        ("zentorch", {}, "another CPU_OPS_PROVIDER"),
        ("auto", {"tensor_parallel_size": 4, "nnodes": 2}, "more than 2 tensor parallel ranks across machines"),
    ],
)
def test_what_depends_on_the_batch_is_refused(provider, options, cause, tmp_path, monkeypatch):
    if provider == "zentorch":
        pytest.importorskip("zentorch")
    monkeypatch.setenv("CPU_OPS_PROVIDER", provider)
    write_float(tmp_path)
    assert f"cpu-ops cannot obey VLLM_BATCH_INVARIANT=1 with {cause}" in in_process(_configure, tmp_path, options).log
