"""A setting that asks for speculation is obeyed or refused. `auto` stands aside, and says why."""

import pytest

from tests.vllm_plugin.engine import OPTIONS
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_models import configure

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
PIPELINE = {"pipeline_parallel_size": 2}

# Each case has CPU_OPS_SPECULATE, the engine's options, and the outcome.
CASES = [
    ("auto", {}, "auto"),
    ("ngram", {"enable_lora": True}, "ngram"),
    ("self", {"speculative_config": NGRAM}, "by vLLM's ngram"),
    ("off", {}, "off: None"),
    ("auto", PIPELINE, "off: pipeline parallelism"),
    ("auto", {"enable_lora": True}, "auto"),
    ("auto", {"enable_lora": True, "fully_sharded_loras": True}, "off: fully sharded LoRA"),
    ("auto", {"return_sampling_mask": True, "logprobs_mode": "processed_logprobs"}, "off: sampling masks"),
    ("ngram", PIPELINE, "cannot obey CPU_OPS_SPECULATE=ngram with pipeline parallelism"),
    ("ngram", {"enable_lora": True, "fully_sharded_loras": True}, "CPU_OPS_SPECULATE=ngram with fully sharded LoRA"),
    ("self", {"enable_lora": True}, "cannot obey CPU_OPS_SPECULATE=self with LoRA"),
    ("auto", {"speculative_config": NGRAM, **PIPELINE}, "obey --speculative-config with pipeline parallelism"),
    ("auto", {"speculative_config": NGRAM | {"rejection_sample_method": "block"}}, "with rejection_sample_method"),
    ("always", {}, "CPU_OPS_SPECULATE"),
]


def outcome(folder, mode, options):
    from vllm import EngineArgs

    from cpu_ops._vllm_plugin import decisions
    from cpu_ops._vllm_plugin.speculation import config as speculation

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CPU_OPS_SPECULATE", mode)
        try:
            config = EngineArgs(folder, **OPTIONS | options).create_engine_config()
        except ValueError as error:
            return str(error)
        if not config.speculative_config:
            return f"off: {decisions.of(config)['against_speculation']}"
        return speculation.our_mode(config) or f"by vLLM's {config.speculative_config.method}"


def outcomes(folder):
    return {"outcomes": [outcome(folder, mode, options) for mode, options, _ in CASES]}


def test_each_setting_is_obeyed_or_refused(tmp_path):
    configure("llama", architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    for (mode, options, expected), found in zip(CASES, in_process(outcomes, str(tmp_path)).outcomes, strict=True):
        assert found == expected if expected == mode else expected in found, (mode, options, found)
