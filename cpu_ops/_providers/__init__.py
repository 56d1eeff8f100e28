"""Chooses the provider, which is the set of kernels that runs: ours ("native"), zentorch's or Triton's.

Callers hold a provider by its name, because Dynamo can treat a string as a constant of the graph. A provider imports
its third-party package only when it is chosen.
"""

import torch

from cpu_ops._providers.base import Provider
from cpu_ops._providers.native import Native
from cpu_ops._providers.triton import Triton
from cpu_ops._providers.zentorch import Zentorch
from cpu_ops._runtime import settings
from cpu_ops._runtime.library import constant_in_graphs

PROVIDERS: dict[str, Provider] = {provider.name: provider for provider in (Native(), Zentorch(), Triton())}

# The provider that takes whatever the chosen one does not.
NATIVE = Native.name

# CPU_OPS_PROVIDER=auto means the native kernels, since no other provider has been measured faster on any CPU.
_BY_SETTING = PROVIDERS | {"auto": PROVIDERS[NATIVE]}


@constant_in_graphs
def for_packing(dtype: torch.dtype) -> str:
    """The name of the provider that packs weights of this dtype."""
    chosen = _BY_SETTING[settings.provider()]
    return chosen.name if dtype in chosen.load() else NATIVE


@constant_in_graphs
def _for_plain_operands() -> str:
    chosen = _BY_SETTING[settings.provider()]
    return chosen.name if chosen.takes_plain_operands and chosen.load() else NATIVE


def for_plain_operands() -> Provider:
    """The provider of paged attention, and of linear layers whose weight is not packed.

    An exported program always gets the native ops, since only those are public.
    """
    return PROVIDERS[NATIVE if torch.compiler.is_exporting() else _for_plain_operands()]


def active() -> str:
    """The name of the provider in use. Every provider that works takes float32."""
    return for_packing(torch.float32)


def zentorch_can_take(dtype: torch.dtype) -> bool:
    """Whether zentorch could run this dtype here, whichever provider is chosen."""
    try:
        return dtype in PROVIDERS[Zentorch.name].load()
    except settings.SettingError:
        return False
