"""Expands the latent attention of one model into ordinary attention.

vLLM has only VLLM_MLA_DISABLE=1 for that, which holds for a whole process and is read before the platform is asked.
Way out: that becomes a field of ModelConfig.
"""

from typing import TYPE_CHECKING

from cpu_ops._vllm_plugin import follows
from cpu_ops._vllm_plugin.patches.mechanism import Patch, with_value

if TYPE_CHECKING:
    from vllm.config import ModelConfig

PATCH = Patch({"vllm.envs:VLLM_MLA_DISABLE": with_value(True)})


@follows("vllm.config:ModelConfig.use_mla")
def apply_to(model: "ModelConfig") -> None:
    with PATCH.applied():  # vLLM derives the head size from it.
        model.model_arch_config = model.get_model_arch_config()
    model.model_arch_config.is_deepseek_mla = False
