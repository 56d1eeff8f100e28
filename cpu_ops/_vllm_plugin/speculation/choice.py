"""Builds the speculator for a loaded model, and tells the log what it chose."""

import time
from typing import Any

from cpu_ops._vllm_plugin import logger
from cpu_ops._vllm_plugin.layers import batch_invariance
from cpu_ops._vllm_plugin.speculation import config, self_copy
from cpu_ops._vllm_plugin.speculation.checkpoints import CheckpointDrafter
from cpu_ops._vllm_plugin.speculation.draft_model import ModelDrafter
from cpu_ops._vllm_plugin.speculation.ngram import NgramDrafter
from cpu_ops._vllm_plugin.speculation.self_copy import SelfCopy
from cpu_ops._vllm_plugin.speculation.speculators import AdaptiveSpeculator, Speculator

# `auto` makes the copy only within these limits. A larger share of the weights would save too little, and smaller
# weights stay in the caches, where reading them is no bound.
_LARGEST_SHARE_OF_WEIGHTS = 0.45
_LARGEST_SHARE_OF_MEMORY = 0.25
_FEWEST_BYTES_OF_WEIGHTS = 128 << 20


def why_no_copy(runner: Any, free_bytes: int) -> str | None:
    """`free_bytes` is the memory that is left beside the weights, and the KV cache if the user has sized that."""
    weights, copy = self_copy.bytes_of_weights_and_copy(runner.model)
    obstacle = config.obstacle_to_draft_models(runner.vllm_config)
    reasons = {
        f"it cannot draft with {obstacle}": obstacle,
        "the model is small": weights < _FEWEST_BYTES_OF_WEIGHTS,
        "the model is quantised already": copy > _LARGEST_SHARE_OF_WEIGHTS * weights,
        "each draft would make a step read more experts": runner.layer_counts["expert"],
        "its passes would exchange as much between ranks as steps do": runner.parallel_config.world_size > 1,
        "steps are not replayed": not runner.replaying,
        f"it would take {copy / (1 << 30):.2f} GiB of the {free_bytes / (1 << 30):.2f} GiB that are free": (
            copy > _LARGEST_SHARE_OF_MEMORY * free_bytes
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def choose(
    runner: Any, checkpoint: CheckpointDrafter | None, free_bytes: int
) -> tuple[Speculator | None, SelfCopy | None]:
    spec, mode = runner.vllm_config.speculative_config, config.our_mode(runner.vllm_config)
    if not spec:
        logger.info("Speculation is off, because of %s", config.why_off(runner.vllm_config))
        return None, None
    if cause := batch_invariance.broken_by_layer():
        if mode != "auto":
            raise ValueError(f"cpu-ops cannot speculate with {cause}, since drafts would change the output")
        logger.info("Speculation is off, because of %s", cause)
        return None, None
    if not mode:
        logger.info("Speculation drafts %d tokens, by %s", spec.num_speculative_tokens, spec.method)
        ngram = None if checkpoint else NgramDrafter(runner.req_states, spec.prompt_lookup_min, spec.prompt_lookup_max)
        return Speculator(ngram, checkpoint), None

    ngram = None if mode == "self" else NgramDrafter(runner.req_states)
    reason = {"ngram": "CPU_OPS_SPECULATE=ngram", "self": None, "auto": why_no_copy(runner, free_bytes)}[mode]
    if reason:
        logger.info("Speculation drafts from n-grams. It makes no 4-bit copy of the model, because %s", reason)
        return AdaptiveSpeculator(runner, ngram, None), None
    start, copy = time.perf_counter(), SelfCopy(runner.model)
    copy.make()
    logger.info(
        "Speculation drafts from %sa 4-bit copy of the model, which takes %.2f GiB and was made in %.1f s",
        "n-grams and " if ngram else "",
        copy.nbytes / (1 << 30),
        time.perf_counter() - start,
    )
    drafter = ModelDrafter(runner, copy, set(runner.compilation_config.static_forward_context))
    return AdaptiveSpeculator(runner, ngram, drafter), copy
