"""Tries to serve one architecture in float32, and compares the results with those of Transformers."""

import signal
import tempfile
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.sweep import checkpoints, quirks, small_models
from tests.vllm_plugin.engine import OPTIONS, generate, logprob_errors

SERVED, REFUSED, NOT_BUILT = "served", "refused", "not built"
# Each of these is a fault.
CRASHES, FAILS, WRONG = "crashes at start-up", "fails at a request", "wrong"

TOLERANCE = 2e-3
_SECONDS = 300


def _pooling_task(architecture):
    if "ForToken" in architecture or architecture == "BertForMaskedLM":
        return "token_classify"
    return "classify" if "Classification" in architecture else "token_embed"


def _run_in_transformers(model, runner, task, prompt):
    tokens = torch.tensor([prompt])
    if model.config.model_type == "shieldgemma2":  # vLLM gives the difference between "Yes" and "No".
        return -model(tokens).logits[0].diff()
    if runner == "generate" or task != "token_embed":
        return model(tokens).logits[0]
    if model.config.model_type == "clip":
        return model.text_projection(model.text_model(tokens).last_hidden_state[0])
    if model.config.model_type == "siglip":  # vLLM reverses the tokens, so that the last is where BERT's first is.
        return model.text_model.head(model.text_model(tokens).last_hidden_state[0]).flip(0)
    if "ForRetrieval" in type(model).__name__:
        return model(tokens).embeddings[0]
    return model.base_model(tokens).last_hidden_state[0]


def _pooling_error(llm, model, task, prompts):
    import vllm

    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = llm.encode(
        requests, vllm.PoolingParams(use_activation="ForRetrieval" in type(model).__name__), pooling_task=task
    )
    pairs = zip(outputs, prompts, strict=True)
    return max(
        (x.outputs.data - _run_in_transformers(model, "pooling", task, prompt)).abs().max() for x, prompt in pairs
    )


def how_it_ran(log, runner):
    """Returns whether the log shows a model on the fast path, and words for that. Pooling has no steps to replay."""
    is_compiled = "AOT compil" in log and "is not compiled" not in log  # vLLM has saved a graph, or loaded one.
    is_replayed = "Decode steps are replayed" in log and "Decode steps are not replayed" not in log
    words = "compiled" if is_compiled else "not compiled"
    if runner == "pooling":
        return is_compiled, words
    return is_compiled and is_replayed, f"{words}, {'replayed' if is_replayed else 'not replayed'}"


@torch.no_grad()
def run(architecture, runner, eager=False):
    """Returns the `outcome`, and its `detail`. `runner` is "generate" or "pooling"."""
    import vllm

    from cpu_ops._vllm_plugin import refusal

    if architecture in quirks.CANNOT_BE_BUILT:
        return {"outcome": NOT_BUILT, "detail": quirks.CANNOT_BE_BUILT[architecture]}
    signal.alarm(_SECONDS)
    task = _pooling_task(architecture)
    # The second is cut into chunks, unless the model is an encoder.
    prompts = [torch.randint(4, small_models.VOCABULARY, (length,)).tolist() for length in (1, 90, 17)]
    options = OPTIONS | {"dtype": "float32", "enforce_eager": eager, "max_model_len": 128, "runner": runner}
    options |= {"skip_tokenizer_init": False} | quirks.ENGINE_OPTIONS.get(architecture, {})
    if runner == "pooling":
        options |= {"max_num_batched_tokens": 128, "pooler_config": vllm.config.PoolerConfig(task=task)}

    with tempfile.TemporaryDirectory() as folder:
        outcome = NOT_BUILT
        try:
            model = small_models.build(architecture)
            _run_in_transformers(model, runner, task, prompts[1])
            checkpoints.save(model, architecture, Path(folder))

            outcome = CRASHES
            llm = vllm.LLM(
                folder, language_model_only=model.config.model_type not in quirks.NEED_IMAGE_PROCESSORS, **options
            )

            outcome = FAILS
            if runner == "pooling":
                error = _pooling_error(llm, model, task, prompts)
            else:
                error = logprob_errors(model, SimpleNamespace(**generate(llm, prompts))).max()
        except Exception as exception:
            traceback.print_exc()
            reason = exception if str(exception).startswith(quirks.REFUSALS) else refusal.within(exception)
            if outcome == CRASHES and reason:
                return {"outcome": REFUSED, "detail": str(reason)}
            return {"outcome": outcome, "detail": f"{type(exception).__name__}: {' '.join(str(exception).split())}"}
    return {"outcome": SERVED if error <= TOLERANCE else WRONG, "detail": f"off by {error:.1e}"}
