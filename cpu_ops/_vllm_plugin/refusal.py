"""The error for whatever cpu-ops will not start with."""

from cpu_ops._runtime.settings import SettingError


class Refusal(ValueError):
    """Gives the reason in one sentence. `vllm serve` shows it with no traceback, and `LLM` raises it."""


def _with_way_out(sentence: str) -> Refusal:
    return Refusal(f"{sentence}; if you have vLLM's own CPU build, CPU_OPS_VLLM=off lets that try")


def not_served(what: str) -> Refusal:
    return _with_way_out(f"cpu-ops does not serve {what}")


def not_obeyed(setting: str, obstacle: str) -> Refusal:
    return _with_way_out(f"cpu-ops cannot obey {setting} with {obstacle}")


def within(error: BaseException) -> ValueError | None:
    """The refusal that `error` is or holds, if any. pydantic wraps one that is raised while vLLM builds its config."""
    from pydantic import ValidationError

    cause = error.errors()[0].get("ctx", {}).get("error") if isinstance(error, ValidationError) else error
    return cause if isinstance(cause, Refusal | SettingError) else None
