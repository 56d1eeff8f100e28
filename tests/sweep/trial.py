"""Tries to serve one architecture, uncompiled and in float32, and compares the results with those of Transformers."""

import json
import signal
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.sweep import small_models
from tests.vllm_plugin.engine import OPTIONS, generate, logprob_errors

SERVED, REFUSED, NOT_BUILT = "served", "refused", "not built"
# Each of these is a fault.
CRASHES, FAILS, WRONG = "crashes at start-up", "fails at a request", "wrong"

TOLERANCE = 2e-3
_SECONDS = 300


def _pooling_task(architecture):
    if "Classification" not in architecture:
        return "token_embed"
    return "token_classify" if "Token" in architecture else "classify"


def _pooled_by_transformers(model, task, prompt):
    if task != "token_embed":
        return model(torch.tensor([prompt])).logits[0]
    return getattr(model, "text_model", model.base_model)(torch.tensor([prompt])).last_hidden_state[0]


def _pooling_error(llm, model, task, prompts):
    import vllm

    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = llm.encode(requests, vllm.PoolingParams(use_activation=False), pooling_task=task)
    pairs = zip(outputs, prompts, strict=True)
    return max((x.outputs.data - _pooled_by_transformers(model, task, prompt)).abs().max() for x, prompt in pairs)


@torch.no_grad()
def run(architecture, runner):
    """Returns the `outcome`, and its `detail`. `runner` is "generate" or "pooling"."""
    import vllm

    from cpu_ops._vllm_plugin import refusals

    signal.alarm(_SECONDS)
    task = _pooling_task(architecture)
    # The second is cut into chunks, unless the model is an encoder.
    prompts = [torch.randint(3, small_models.VOCABULARY, (length,)).tolist() for length in (1, 90, 17)]
    options = OPTIONS | {"dtype": "float32", "enforce_eager": True, "max_model_len": 128, "runner": runner}
    if runner == "pooling":
        options |= {"max_num_batched_tokens": 128, "pooler_config": vllm.config.PoolerConfig(task=task)}

    with tempfile.TemporaryDirectory() as folder:
        outcome = NOT_BUILT
        try:
            model = small_models.build(architecture)
            _pooled_by_transformers(model, task, prompts[1]) if runner == "pooling" else model(
                torch.tensor(prompts[1:2])
            )
            model.save_pretrained(folder)
            config = Path(folder, "config.json")
            config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": [architecture]}))

            outcome = CRASHES
            llm = vllm.LLM(folder, language_model_only=True, **options)

            outcome = FAILS
            if runner == "pooling":
                error = _pooling_error(llm, model, task, prompts)
            else:
                error = logprob_errors(model, SimpleNamespace(**generate(llm, prompts))).max()
        except Exception as exception:
            traceback.print_exc()
            if outcome == CRASHES and (refusal := refusals.find(exception)):
                return {"outcome": REFUSED, "detail": refusal}
            return {"outcome": outcome, "detail": f"{type(exception).__name__}: {' '.join(str(exception).split())}"}
    return {"outcome": SERVED if error <= TOLERANCE else WRONG, "detail": f"off by {error:.1e}"}
