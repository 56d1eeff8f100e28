"""Refuses a back end for structured output whose library is missing, as two of them usually are on Power.

vLLM imports the library only when a request needs it, so the server would start and then fail on those requests.
"""

import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_LIBRARIES = {"guidance": "llguidance", "outlines": "outlines_core"}


def check_config(config: "VllmConfig") -> None:
    backend = config.structured_outputs_config.backend
    if (library := _LIBRARIES.get(backend)) and not importlib.util.find_spec(library):
        raise ValueError(
            f"cpu-ops cannot use the {backend} back end for structured output, since {library} is not installed; "
            "install it, or use xgrammar"
        )
