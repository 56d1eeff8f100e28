"""The environment variables, all of which are read here."""

import os


class SettingError(ValueError):
    """Says in one sentence why a setting cannot be obeyed."""


def _choice(variable: str, *valid: str) -> str:
    value = os.environ.get(variable) or valid[0]
    if value not in valid:
        raise SettingError(f"{variable} is {value!r}, but takes one of: {', '.join(valid)}")
    return value


def isa() -> str | None:
    """The ISA to use in place of the best one. The library checks it against the CPU."""
    return os.environ.get("CPU_OPS_ISA") or None


def provider() -> str:
    """The name of the provider that the user asks for, or "auto"."""
    return _choice("CPU_OPS_PROVIDER", "auto", "native", "zentorch", "triton")


def compress() -> str:
    """Whether bfloat16 weights are compressed."""
    return _choice("CPU_OPS_COMPRESS", "auto", "on", "off")


def replay() -> bool:
    """Whether calls run from recordings: vLLM's decode steps, and those of `optimize` and `reduce-overhead`."""
    return _choice("CPU_OPS_REPLAY", "on", "off") == "on"


def speculate() -> str:
    """What vLLM's runner drafts tokens with."""
    return _choice("CPU_OPS_SPECULATE", "auto", "off", "ngram", "self")


def zentorch_prepacks() -> bool:
    """Whether zentorch reorders a weight ahead of time. The setting is vLLM's."""
    return _choice("VLLM_ZENTORCH_WEIGHT_PREPACK", "1", "0") == "1"


def int4_takes_int8() -> bool:
    """Whether 4-bit weights get int8 activations. vLLM defaults to 1, but that is lossy, so we default to 0."""
    return _choice("VLLM_CPU_INT4_W4A8", "0", "1") == "1"


def blocks_take_int8() -> bool:
    """The same setting for GGUF, `cpu_int8` and `cpu_int4`. Those have int8 activations unless it is 0."""
    return _choice("VLLM_CPU_INT4_W4A8", "1", "0") == "1"


def vllm() -> str:
    """Whether the plugin takes over in vLLM."""
    return _choice("CPU_OPS_VLLM", "auto", "on", "off")


def vllm_forced_to_stock_cpu() -> bool:
    """Whether VLLM_TARGET_DEVICE makes vLLM take its own CPU platform without asking any plugin."""
    return os.environ.get("VLLM_TARGET_DEVICE", "").lower() == "cpu"


def threads() -> int | None:
    """The thread count that the user gave OpenMP. In a list, the first count is that of the outermost region."""
    count = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(count) if count.isdigit() and int(count) > 0 else None


def openmp_binds_threads() -> bool:
    """Whether the user has told OpenMP where its threads go."""
    return any(name in os.environ for name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"))
