"""The other tests run on the newest vLLM. These put the oldest one that the plugin accepts ahead of it on the path."""

import sys
from pathlib import Path

import pytest

from cpu_ops._vllm_plugin.activation import SUPPORTED_VLLM
from tests.packaging.commands import ROOT, run
from tests.vllm_plugin.engine import OPTIONS, assert_logprobs_match, generate, some_prompts
from tests.vllm_plugin.patches.test_patches import read_signatures
from tests.vllm_plugin.process import in_process
from tests.vllm_plugin.test_hybrids import build

OLDEST = f"{SUPPORTED_VLLM[0]}.0"


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    """The result of a small hybrid on it, and that model."""
    packages, folder, model = ROOT / "build/oldest-vllm", tmp_path_factory.mktemp("model"), build("nemotron_h")
    uv = Path(sys.executable).with_name("uv")
    run(uv, "pip", "install", "--python", sys.executable, "--no-deps", "--target", packages, f"vllm=={OLDEST}")
    model.save_pretrained(folder)
    return in_process(serve_and_read_signatures, str(folder), some_prompts(), env={"PYTHONPATH": str(packages)}), model


def serve_and_read_signatures(folder, prompts):
    import vllm

    signatures = read_signatures()  # They must be read before a worker replaces them.
    llm = vllm.LLM(folder, dtype="float32", enforce_eager=True, **OPTIONS)
    return signatures | generate(llm, prompts) | {"version": vllm.__version__}


def test_it_serves(oldest):
    result, model = oldest
    assert result.version == OLDEST
    assert_logprobs_match(model, result, 3e-4)


def test_it_has_the_patched_names_with_their_parameters(oldest):
    targets = [target for targets in oldest[0].targets.values() for target in targets]
    assert targets
    assert [path for path, expected, found in targets if found != expected] == []
