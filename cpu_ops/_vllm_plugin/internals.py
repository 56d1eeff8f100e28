"""All that reaches past vLLM's plugin interfaces. Check this file first against a new version of vLLM."""

import contextlib
import functools
import importlib
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from vllm import envs, platforms
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers import vocab_parallel_embedding
from vllm.v1.attention.ops import vit_attn_wrappers
from vllm.v1.worker import utils as worker_utils
from vllm.v1.worker.cpu import logprob, sampler

from cpu_ops._runtime.library import ops

_LAYERS = "vllm.model_executor.layers"


def weight_is_read_directly(layer: nn.Module) -> bool:
    return getattr(layer, "_cpu_skip_gemm_dispatch", False)


@contextlib.contextmanager
def stock_packing_skips(is_ours: Callable[[nn.Module], bool]) -> Iterator[None]:
    """vLLM's own CPU build would pack these layers for oneDNN while they load, and drop their weights."""
    stock = layer_utils.dispatch_cpu_unquantized_gemm

    def dispatch(layer: nn.Module, remove_weight: bool) -> None:
        if not is_ours(layer):
            stock(layer, remove_weight)

    with (
        mock.patch.object(layer_utils, stock.__name__, dispatch),
        mock.patch.object(vocab_parallel_embedding, stock.__name__, dispatch, create=True),
    ):
        yield


def offer_kernels(*, int8: type, mixed: type, float8: type, keep_stock: bool) -> None:
    """vLLM's way to register a kernel puts it last, after kernels that accept a layer even if their op is missing."""
    for name, kernel in {"_INT8": int8, "": mixed, "_FP8": float8, "_FP8_BLOCK": float8, "_WFP8A16": float8}.items():
        lists = getattr(linear_kernels, f"_POSSIBLE{name}_KERNELS")
        stock = [other for other in lists[platforms.PlatformEnum.CPU] if keep_stock and other is not kernel]
        lists[platforms.PlatformEnum.CPU] = [kernel, *stock]


def keep_float8_scales() -> None:
    """vLLM would round merged layers again, to the largest of their scales."""

    def transpose(weight: Tensor, scales: Tensor, widths: list[int], input_scale: Any = None) -> Any:
        return weight.t(), scales, input_scale

    for name in ("fp8", "compressed_tensors.schemes.compressed_tensors_w8a8_fp8"):
        module: Any = importlib.import_module(f"{_LAYERS}.quantization.{name}")
        module.process_fp8_weight_tensor_strategy = transpose


@contextlib.contextmanager
def expert_methods_from(choose: Callable[[Any, Callable[[], Any]], Any]) -> Iterator[None]:
    """`choose` gets the layer, and a function that gives vLLM's own choice."""
    layer_class = importlib.import_module(f"{_LAYERS}.fused_moe.routed_experts").RoutedExperts
    stock = layer_class._get_quant_method
    with mock.patch.object(
        layer_class, "_get_quant_method", lambda layer, *args: choose(layer, lambda: stock(layer, *args))
    ):
        yield


@contextlib.contextmanager
def experts_need_no_stock_kernel() -> Iterator[None]:
    """Each method looks for a kernel as it is built, and fails if none of vLLM's takes the layer."""
    tensors = "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
    any_shape = importlib.import_module(f"{_LAYERS}.fused_moe.oracle.int_wna16").WNA16MoEBackend.MARLIN
    answers = {
        "fused_moe.unquantized_fused_moe_method.select_unquantized_moe_backend": (None, None),
        f"{tensors}_w8a8_int8.select_int8_moe_backend": (None, None),
        f"{tensors}_wna16.select_wna16_moe_backend": (any_shape, None),
        f"{tensors}_wna16.check_moe_marlin_supports_config": True,
    }
    for module in ("quantization.auto_gptq", "quantization.auto_awq"):
        answers |= {
            f"{module}.select_wna16_moe_backend": (None, None),
            f"{module}.check_moe_marlin_supports_layer": True,
        }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(f"{_LAYERS}.{name}", return_value=answer))
        yield


def what_needs_the_triton_runner(config: Any) -> list[str]:
    return config._get_standalone_cpu_model_runner_unsupported_features()


def replace_encoder_attention(attend: Callable[..., Tensor | None]) -> None:
    """That of image and audio encoders, which have no back end. Where `attend` gives None, vLLM's own runs."""
    stock = inspect.unwrap(vit_attn_wrappers.apply_sdpa)

    @functools.wraps(stock)
    def apply(*args: Any, **kwargs: Any) -> Tensor:
        result = attend(*args, **kwargs)
        return stock(*args, **kwargs) if result is None else result

    vit_attn_wrappers.apply_sdpa = apply


@contextlib.contextmanager
def on_zen(*, int8_activations: bool = False) -> Iterator[None]:
    """Only for this long, or vLLM would also send attention and other layers to zentorch."""
    with (
        mock.patch.object(platforms.current_platform, "is_zen_cpu", return_value=True),
        mock.patch.dict(vars(envs), VLLM_CPU_INT4_W4A8=int8_activations),
    ):
        yield


def zentorch_kernel(kind: str, config: Any, *names: Any) -> Any:
    """None if it does not take such a layer."""
    kernel = (
        linear_kernels.ZentorchInt8ScaledMMLinearKernel if kind == "int8" else linear_kernels.ZentorchWNA16LinearKernel
    )
    with on_zen():
        return kernel(config, *names) if kernel.is_supported()[0] and kernel.can_implement(config)[0] else None


def silence_stock_advice() -> None:
    """Drops log lines that are untrue of our worker, which needs nothing preloaded and keeps its threads."""
    for name, words in (
        ("vllm.v1.worker.cpu_worker", "not found in LD_PRELOAD"),
        ("vllm.v1.worker.cpu_worker", "`torch.set_num_threads` after the thread binding"),
        ("vllm.utils.torch_utils", "Reducing Torch threads"),
    ):
        logging.getLogger(name).addFilter(functools.partial(_lacks, words))


def _lacks(words: str, record: logging.LogRecord) -> bool:
    return words not in str(record.msg)


@contextlib.contextmanager
def cache_on_huge_pages() -> Iterator[None]:
    """vLLM would write zeros over the whole cache. Fresh pages are zero too, and cost nothing until they are used."""

    def allocate(size: int, device: torch.device) -> Tensor:
        return ops._allocate_streamed(size).view(torch.int8)

    with mock.patch.object(worker_utils, "_allocate_kv_cache_buffer", allocate):
        yield


@contextlib.contextmanager
def short_warm_up(runner: Any, tokens: int, requests: int) -> Iterator[None]:
    """vLLM warms up on its largest batch, which takes a CPU minutes. One small one compiles the same graph."""
    scheduler = runner.scheduler_config
    with (
        mock.patch.object(runner, "max_num_tokens", min(tokens, runner.max_num_tokens)),
        mock.patch.object(runner, "max_num_reqs", min(requests, runner.max_num_reqs)),
        mock.patch.object(scheduler, "max_num_seqs", min(requests, scheduler.max_num_seqs)),
    ):
        yield


@contextlib.contextmanager
def saved_graphs_load() -> Iterator[None]:
    """vLLM saves the compiled graph, but on loading it calls a method that only its back end for GPUs has."""
    stock = torch.compiler.load_compiled_function

    def load(*args: Any, **kwargs: Any) -> Any:
        loaded: Any = stock(*args, **kwargs)
        vars(loaded._artifacts.compiled_fn).setdefault("finalize_loading", lambda config: None)
        return loaded

    with mock.patch.object(torch.compiler, stock.__name__, load):
        yield


def replace_top_k_top_p() -> None:
    """Without Triton, vLLM sorts the whole vocabulary for top-p."""

    def apply(logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True) -> Tensor:
        if k is not None or p is not None:
            logits = logits.to(torch.float32)
            ops._top_k_top_p.default(logits, k, p)
        return logits

    sampler.apply_top_k_top_p = apply


def replace_logprobs() -> None:
    """vLLM compiles these, once for one row and once for several, and the two kernels add in different orders."""

    def logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
        return logits.log_softmax(-1, dtype=torch.float32).gather(-1, token_ids.long())

    def ranks(logits: Tensor, token_ids: Tensor) -> Tensor:
        return (logits >= logits.gather(-1, token_ids[:, None])).count_nonzero(-1)

    logprob.compute_token_logprobs, logprob._compute_token_ranks = logprobs, ranks
