"""Refuses a request that vLLM's front end would accept, and that would then end the engine in the middle of a step."""

import math
from collections.abc import Iterator

from vllm import SamplingParams
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.worker.cpu import logits_processors as limits

from cpu_ops._vllm_plugin import follows

_LARGEST_FACTOR = 1e30  # A logit that is multiplied or divided by this still fits in float32.


def check(request: EngineCoreRequest, model: ModelConfig) -> None:
    """Takes a request that is about to be sent to the engine."""
    vocabulary, params = model.get_vocab_size(), request.sampling_params
    # Tokens that stand for an image are replaced before the embedding, so vLLM lets a multimodal model's through.
    if not request.mm_features and (token := max(request.prompt_token_ids or [0])) >= vocabulary:
        raise VLLMValidationError(f"The prompt has the token {token}, but the model has only {vocabulary} tokens")
    if params:
        for name, reason in _faults(params, vocabulary):
            raise VLLMValidationError(f"{name} {reason}", parameter=name)
        # The runner keeps lengths in 32 bits. No answer is longer than the context anyway.
        params.max_tokens = min(params.max_tokens or model.max_model_len, model.max_model_len)
        params.min_tokens = min(params.min_tokens, params.max_tokens)


@follows(
    "vllm.v1.worker.cpu.logits_processors:CPULogitBiasState.add_request",
    "vllm.v1.worker.cpu.logits_processors:CPUPenalties.add_request",
    "vllm.v1.worker.cpu.logits_processors:CPUBadWords.add_request",
    "vllm.v1.worker.cpu.logprob:LogprobTokenIdsState.add_request",
    "vllm.v1.worker.cpu.logprob:PromptLogprobsWorker.add_request",
    "vllm.v1.worker.cpu.sampler:CPUSamplingStates.add_request",
)
def _faults(params: SamplingParams, vocabulary: int) -> Iterator[tuple[str, str]]:
    """Yields a parameter's name, and what is wrong with it."""
    for name, values, most in (
        ("allowed_token_ids", params.allowed_token_ids, limits.MAX_NUM_ALLOWED_TOKEN_IDS),
        ("logit_bias", params.logit_bias, limits.MAX_NUM_LOGIT_BIAS_TOKENS),
    ):
        if len(values or ()) > most:
            yield name, f"has {len(values or ())} tokens, but may have at most {most}"
    if params.min_tokens and len(params.all_stop_token_ids) > (most := limits.MAX_NUM_STOP_TOKEN_IDS):
        yield "stop_token_ids", f"may have at most {most} with min_tokens, the model's included"
    if params.min_tokens and max(params.all_stop_token_ids, default=0) >= vocabulary:
        yield "min_tokens", f"needs end tokens among the model's {vocabulary} tokens"
    if not all(-math.inf <= bias <= _LARGEST_FACTOR for bias in (params.logit_bias or {}).values()):
        yield "logit_bias", f"must hold numbers of at most {_LARGEST_FACTOR}"
    if not 1 / _LARGEST_FACTOR <= params.repetition_penalty <= _LARGEST_FACTOR:
        yield "repetition_penalty", f"must be from {1 / _LARGEST_FACTOR:.0e} to {_LARGEST_FACTOR}"
    if not -(1 << 63) <= (params.seed or 0) < 1 << 63:
        yield "seed", "must fit in a signed integer of 64 bits"
    if any(token >= vocabulary for word in params.bad_words_token_ids or () for token in word):
        yield "bad_words", f"has a word with a token that is not among the model's {vocabulary}"
