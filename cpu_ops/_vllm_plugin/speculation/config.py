"""The methods that stand for CPU_OPS_SPECULATE in vLLM's configuration, and those of vLLM's own that we serve."""

from vllm.config import SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig, register_speculative_method

METHOD, METHOD_WITH_HEAD = "cpu_ops", "cpu_ops_mtp"

# With the last sampled token, that makes 16 rows for each request.
MOST_DRAFTS = 15
MOST_MODEL_DRAFTS = 8

# The classes of their configurations. A subclass, such as multi-module MTP, works differently.
NGRAM_METHODS = ("NgramSpeculatorConfig", "NgramGPUSpeculatorConfig")
GEMMA4_METHOD = "Gemma4MTPSpeculatorConfig"
MODEL_METHODS = (
    "StandaloneARSpeculatorConfig",
    "EagleSpeculatorConfig",
    "Eagle3SpeculatorConfig",
    "MTPSpeculatorConfig",
    "OurSpeculatorConfigWithHead",
    GEMMA4_METHOD,
)


class OurSpeculatorConfig(SpeculatorConfig):
    speculator_class = "cpu_ops._vllm_plugin.speculation.speculators.AdaptiveSpeculator"
    supported_options = frozenset({"speculator_options"})

    @property
    def num_lookahead_tokens(self) -> int:
        """The slots that the scheduler keeps ready after each request's last token. The 4-bit copy writes to those."""
        return 0 if self.spec_config.speculator_options == {"mode": "ngram"} else MOST_MODEL_DRAFTS


class OurSpeculatorConfigWithHead(MTPSpeculatorConfig):
    speculator_class = OurSpeculatorConfig.speculator_class
    supported_options = OurSpeculatorConfig.supported_options

    @classmethod
    def adapt_draft_model_config(cls, spec: SpeculativeConfig) -> None:
        """vLLM would warn that later guesses are poorer. We draft only those that pay."""


register_speculative_method(METHOD, OurSpeculatorConfig)
register_speculative_method(METHOD_WITH_HEAD, OurSpeculatorConfigWithHead)


def our_mode(config: VllmConfig) -> str | None:
    """The value of CPU_OPS_SPECULATE. It is None with no speculation, and under --speculative-config."""
    spec = config.speculative_config
    return (
        (spec.speculator_options or {})["mode"] if spec and spec.custom_method in (METHOD, METHOD_WITH_HEAD) else None
    )


def method_of(spec: SpeculativeConfig) -> str:
    return type(spec.speculator_config).__name__


def has_draft_checkpoint(config: VllmConfig) -> bool:
    return config.speculative_config is not None and method_of(config.speculative_config) in MODEL_METHODS
