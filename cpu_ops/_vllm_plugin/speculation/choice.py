"""Builds the speculator for a loaded model, and tells the log what it chose."""

import time

from cpu_ops._runtime import settings
from cpu_ops._vllm_plugin import decisions, logger
from cpu_ops._vllm_plugin.layers.base import our_layers
from cpu_ops._vllm_plugin.speculation import config, four_bits
from cpu_ops._vllm_plugin.speculation.checkpoints import CheckpointDrafter
from cpu_ops._vllm_plugin.speculation.drafts import Target
from cpu_ops._vllm_plugin.speculation.ngram import NgramDrafter
from cpu_ops._vllm_plugin.speculation.self_copy import SelfDrafter
from cpu_ops._vllm_plugin.speculation.speculators import AdaptiveSpeculator, Speculator

# `auto` makes the copy only within these limits. A larger share of the weights would save too little, and smaller
# weights stay in the caches, where reading them is no bound.
_LARGEST_SHARE_OF_WEIGHTS = 0.45
_LARGEST_SHARE_OF_MEMORY = 0.25
_FEWEST_BYTES_OF_WEIGHTS = 128 << 20


def why_no_copy(target: Target, free_bytes: int) -> str | None:
    """`free_bytes` is the memory that is left beside the weights, and the KV cache if the user has sized that."""
    runner = target.runner
    weights, copy = four_bits.bytes_of_weights_and_copy(runner.model)
    obstacle = decisions.of(runner.vllm_config)["against_self_copy"]
    has_experts = any(layer.kind == "expert" for _, _, layer in our_layers(runner.model))
    reasons = {
        f"it cannot draft with {obstacle}": obstacle,
        "the model is small": weights < _FEWEST_BYTES_OF_WEIGHTS,
        "the model is quantised already": copy > _LARGEST_SHARE_OF_WEIGHTS * weights,
        "each draft would make a step read more experts": has_experts,
        "its passes would exchange as much between ranks as steps do": runner.parallel_config.world_size > 1,
        "steps are not replayed": not target.replaying,
        f"it would take {copy / (1 << 30):.2f} GiB of the {free_bytes / (1 << 30):.2f} GiB that are free": (
            copy > _LARGEST_SHARE_OF_MEMORY * free_bytes
        ),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def choose(target: Target, checkpoint: CheckpointDrafter | None, free_bytes: int) -> Speculator | None:
    runner = target.runner
    spec, mode = runner.vllm_config.speculative_config, config.our_mode(runner.vllm_config)
    if not spec:
        cause = decisions.of(runner.vllm_config)["against_speculation"]
        logger.info("Speculation is off, because of %s", cause or "CPU_OPS_SPECULATE=off")
        return None
    if checkpoint and (mode or (config.method_of(spec) == config.GEMMA4_METHOD and settings.speculate() == "auto")):
        weights, copy = four_bits.bytes_of_weights_and_copy(checkpoint.module)
        if mode and weights >= _FEWEST_BYTES_OF_WEIGHTS and copy <= _LARGEST_SHARE_OF_MEMORY * free_bytes:
            checkpoint.copy.make(checkpoint.module)  # Most of it is the target's LM head.
        logger.info(
            "Speculation drafts from n-grams and %s%s",
            "the model's MTP head" if mode else "Gemma 4's drafter",
            f", with a 4-bit copy that takes {size / (1 << 30):.2f} GiB" if (size := checkpoint.copy.nbytes) else "",
        )
        return AdaptiveSpeculator(runner, NgramDrafter(runner.req_states), checkpoint)
    if not mode:
        logger.info("Speculation drafts %d tokens, by %s", spec.num_speculative_tokens, spec.method)
        if checkpoint:
            return Speculator(None, checkpoint)
        shortest, longest = spec.prompt_lookup_min or 1, spec.prompt_lookup_max or 1
        return Speculator(NgramDrafter(runner.req_states, shortest, longest), None)

    ngram = None if mode == "self" else NgramDrafter(runner.req_states)
    reason = {"ngram": "CPU_OPS_SPECULATE=ngram", "self": None, "auto": why_no_copy(target, free_bytes)}[mode]
    if reason:
        logger.info("Speculation drafts from n-grams. It makes no 4-bit copy of the model, because %s", reason)
        return AdaptiveSpeculator(runner, ngram, None)
    start, drafter = time.perf_counter(), SelfDrafter(target)
    logger.info(
        "Speculation drafts from %sa 4-bit copy of the model, which takes %.2f GiB and was made in %.1f s",
        "n-grams and " if ngram else "",
        drafter.copy.nbytes / (1 << 30),
        time.perf_counter() - start,
    )
    return AdaptiveSpeculator(runner, ngram, drafter)
