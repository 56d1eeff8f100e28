"""`vllm serve` ends a refusal with one sentence, whichever of its processes refuses."""

import pytest

from cpu_ops._vllm_plugin import refusal
from tests.vllm_plugin.process import serve
from tests.vllm_plugin.test_models import build


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (
            ["--kv-transfer-config", '{"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}'],
            "error: cpu-ops does not serve the KV connector LMCacheConnectorV1",
        ),
        (["--kv-cache-dtype", "fp8_inc"], "--kv-cache-dtype is fp8_inc, but"),
    ],
    ids=["by the API server", "by the engine"],
)
def test_a_refusal_has_no_traceback(flags, words, tmp_path):
    build("qwen3").save_pretrained(tmp_path)
    with pytest.raises(RuntimeError), serve(str(tmp_path), ["--skip-tokenizer-init", *flags], tmp_path / "log"):
        pass
    text = (tmp_path / "log").read_text()
    assert words in "\n".join(text.splitlines()[-8:]), text
    assert 'File "' not in text, text


def test_other_errors_keep_their_tracebacks():
    error = refusal.Refusal("less")
    assert refusal.within(error) is error
    assert refusal.within(ValueError("cpu-ops takes less")) is None
