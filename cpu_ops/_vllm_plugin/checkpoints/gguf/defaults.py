"""How a file asks to be used: the default sampling of a model that generates, and the pooling of one that embeds."""

from typing import Any

from cpu_ops._vllm_plugin.checkpoints.gguf.keys import Keys

_POOLING = {0: {}, 1: {"pooling_mode": "mean"}, 2: {"pooling_mode": "cls"}, 3: {"pooling_mode": "last"}}


def sampling(metadata: dict[str, Any]) -> dict[str, Any]:
    """As in generation_config.json."""
    keys = Keys(metadata, "general.sampling")
    try:
        keys.refuse_unless({"mirostat": 0, "xtc_probability": 0, "sequence": None})
        # vLLM penalises every token that a request has, and has no window of the last few.
        window = keys.integer("penalty_last_n", -1, least=-1)
        penalty = keys.number("penalty_repeat", None, least=0.01) if window else None
        if penalty not in (None, 1):
            keys.refuse_unless({"penalty_last_n": -1})
        values = {
            "temperature": keys.number("temp", None, least=-100),
            "top_k": keys.integer("top_k", None, least=-1),
            "top_p": keys.number("top_p", None, least=1e-6, most=1),
            "min_p": keys.number("min_p", None, most=1),
            "repetition_penalty": penalty,
        }
    except ValueError as error:
        raise ValueError(f"{error}; --generation-config vllm serves it with vLLM's own default sampling") from None
    # Rounding gives back the 0.6 that float32 has made 0.6000000238. A negative value means what 0 does.
    given = {name: max(0, round(value, 6)) for name, value in values.items() if value is not None}
    return given and given | {"do_sample": True}


def pooling(keys: Keys) -> dict[str, Any]:
    """The files, by name, in which Sentence Transformers would say it. With those, vLLM serves embeddings."""
    kind = max(0, keys.integer("pooling_type", 0, least=-1))
    if kind not in _POOLING:
        raise keys.error("pooling_type", "none, mean, cls or last for cpu-ops")
    if not kind and keys.flag("attention.causal", True):
        return {}
    modules = [{"path": "pooling", "type": f"sentence_transformers.models.{x}"} for x in ("Pooling", "Normalize")]
    return {"modules.json": modules, "pooling/config.json": _POOLING[kind]}
