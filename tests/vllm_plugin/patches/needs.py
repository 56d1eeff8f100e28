"""For each patch, a function of its name that shows what goes wrong without it. Each runs in a process of its own.

One fails once vLLM no longer has that fault, and then the patch can go.
"""

import dataclasses
import importlib
import inspect
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from vllm import LLM, EngineArgs, SamplingParams
from vllm.config import CompilationMode, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.kernels import linear as kernels
from vllm.platforms import Platform, PlatformEnum
from vllm.platforms.cpu import CpuPlatform

from cpu_ops._vllm_plugin.checkpoints.linear_kernels import Float4Kernel, Int8Kernel
from cpu_ops._vllm_plugin.refusal import Refusal
from tests.sweep import trial
from tests.upstream.uses import patch_modules
from tests.vllm_plugin.engine import OPTIONS
from tests.vllm_plugin.test_models import build

PATCHES = patch_modules()


def _arguments(folder, family="qwen3", **options):
    build(family).save_pretrained(folder)
    return EngineArgs(str(folder), **OPTIONS | options)


def _start(folder, **options):
    return LLM(str(folder), **OPTIONS | {"dtype": "float16", "enforce_eager": True} | options)


def _aten_ops(function, *arguments):
    with torch.profiler.profile() as profile:
        function(*arguments)
    return {event.name for event in profile.events()}


def _outcome(architecture, runner="generate"):
    return trial.run(architecture, runner, eager=True)


def adapter_versions(folder):
    from vllm.lora.request import LoRARequest
    from vllm.v1.core import kv_cache_utils

    first, second = (mock.Mock(lora_request=LoRARequest("x", i, "path")) for i in (1, 2))
    assert kv_cache_utils._gen_lora_extra_hash_keys(first) == kv_cache_utils._gen_lora_extra_hash_keys(second)


def available_memory(folder):
    from vllm.utils import cpu_resource_utils
    from vllm.v1.worker.cpu_worker import get_memory_node_info

    # The cgroup is full, and vLLM asks nothing about what with.
    full = {"get_cgroup_memory_limit": lambda: 1 << 30, "get_cgroup_memory_usage": lambda: 1 << 30}
    with mock.patch.multiple(cpu_resource_utils, **full):
        assert get_memory_node_info(0).available_memory == 0
    assert "memory.stat" not in inspect.getsource(cpu_resource_utils)


def batch_invariance(folder):
    os.environ["VLLM_BATCH_INVARIANT"] = "1"
    build("granite").save_pretrained(folder)
    with pytest.raises(Refusal, match="a Triton kernel, in batch_invariant"):
        _start(folder)


def bursts(folder):
    from vllm.config import SchedulerConfig
    from vllm.v1.core.sched.output import SchedulerOutput

    names = [x.name for fields in map(dataclasses.fields, (SchedulerConfig, SchedulerOutput)) for x in fields]
    assert not [name for name in names if "steps" in name or "burst" in name]


def colpali_bias(folder):
    assert _outcome("ColPaliForRetrieval", "pooling")["outcome"] == trial.WRONG


def cpu_defaults(folder):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "1"
    from vllm.platforms import CpuArchEnum

    latent = _arguments(folder, "deepseek_v3", enable_prefix_caching=True)
    with mock.patch.object(CpuPlatform, "get_cpu_architecture", return_value=CpuArchEnum.OTHER):
        assert not latent.create_engine_config().cache_config.enable_prefix_caching
        config = _arguments(folder, enable_lora=True).create_engine_config()
        CpuPlatform.check_and_update_config(config)
    assert config.compilation_config.mode == CompilationMode.NONE
    assert config.parallel_config.distributed_executor_backend == "mp"


def encoder_attention(folder):
    from vllm.v1.attention.ops.vit_attn_wrappers import apply_sdpa

    assert "aten::scaled_dot_product_attention" in _aten_ops(apply_sdpa, *torch.ones(3, 1, 4, 2, 8))


def engine_fork(folder):
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    _arguments(folder).create_engine_config()
    assert os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == "spawn"


def expanded_latents(folder):
    assert [field.name for field in dataclasses.fields(ModelConfig) if "mla" in field.name] == []
    assert "VLLM_MLA_DISABLE" in inspect.getsource(ModelConfig.use_mla.fget)


def float4_kernels(folder):
    kernels.register_linear_kernel(Float4Kernel, PlatformEnum.CPU, "nvfp4")
    with set_current_vllm_config(VllmConfig()), pytest.raises(ValueError, match="Marlin"):
        kernels.init_nvfp4_linear_kernel(use_a16=True)


def fp8_scales(folder):
    from vllm.model_executor.layers.quantization.fp8 import process_fp8_weight_tensor_strategy

    weight = torch.ones(32, 16, dtype=torch.float8_e4m3fn)
    assert process_fp8_weight_tensor_strategy(weight, torch.tensor([1.0, 2.0]), [16, 16])[1].numel() == 1


def gemma3n_text(folder):
    assert _outcome("Gemma3nForCausalLM")["outcome"] == trial.WRONG


def cut_libraries(folder):
    from torch._inductor import codecache

    source = inspect.getsource(codecache._worker_compile_cpp)
    assert "if not os.path.exists(" in source  # A file of that name is all that it asks for,
    assert not {"rename", "replace", "fsync"} & set(codecache._worker_compile_cpp.__code__.co_names)  # however it ends.


def early_checks(folder):
    with pytest.raises(ValueError, match="requires speculative decoding"):
        _arguments(folder, per_request_spec_decode_metrics="summary").create_engine_config()


def failed_requests(folder):
    from vllm.v1.outputs import ModelRunnerOutput

    assert not [x.name for x in dataclasses.fields(ModelRunnerOutput) if "error" in x.name or "fail" in x.name]


def gguf_model(folder):
    from tests.vllm_plugin.checkpoints.gguf.files import convert

    with pytest.raises((OSError, ValueError), match=r"(?i)config"):
        EngineArgs(str(convert("llama", folder)[1])).create_model_config()


def hidden_gpus(folder):
    from vllm.triton_utils import importing

    had_triton = importing.HAS_TRITON
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert importlib.reload(importing).HAS_TRITON
    assert not had_triton or "cpu" in importlib.import_module("triton.backends").backends


def kv_cache_allocation(folder):
    from vllm.v1.worker.utils import _allocate_kv_cache_buffer

    before = psutil.Process().memory_info().rss
    cache = _allocate_kv_cache_buffer(1 << 28, torch.device("cpu"))
    assert psutil.Process().memory_info().rss - before > cache.nbytes // 2


def laguna_router_bias(folder):
    assert "e_score_correction_bias" in _outcome("LagunaForCausalLM")["detail"]


def latent_attention(folder):
    from vllm.model_executor.layers.attention.mla_attention import MLAAttention

    assert not issubclass(MLAAttention, PluggableLayer)


def linear_kernels(folder):
    kernels.register_linear_kernel(Int8Kernel, PlatformEnum.CPU, "int8")
    with set_current_vllm_config(VllmConfig()):
        assert not isinstance(kernels.init_int8_linear_kernel(True, False, True, "layer"), Int8Kernel)
    assert list(inspect.signature(kernels.register_linear_kernel).parameters)[3:] == []


def logprobs(folder):
    from vllm.v1.worker.cpu.logprob import compute_token_logprobs

    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="recompile"):
        compute_token_logprobs(torch.ones(2, 8), torch.zeros(2, 1, dtype=torch.int64))


def misleading_lines(folder):
    for module, words in PATCHES["misleading_lines"].LINES:
        assert words in Path(importlib.util.find_spec(module).origin).read_text(), words


def missing_ops(folder):
    import vllm

    source = "".join(path.read_text() for path in Path(vllm.__file__).parent.rglob("*.py"))
    supplied = [name for name in torch.ops._C if not name.startswith("advance_decode")]
    aliases = [name for name in vars(torch.ops._C) if name.endswith("_cpu") and not name.startswith("advance_decode")]
    assert len(aliases) >= 10
    assert [name for name in {*supplied, *aliases} if f"_C.{name}" not in source] == []


def model_inspection(folder):
    os.environ["VLLM_CACHE_ROOT"] = str(folder / "cache")
    from vllm.model_executor.models import registry

    arguments = _arguments(folder)
    with mock.patch.object(subprocess, "run", side_effect=SystemExit) as run, pytest.raises(SystemExit):
        arguments.create_model_config()
    assert run.call_args.args[0] == registry._SUBPROCESS_COMMAND


def moe_kernel_search(folder):
    from tests.vllm_plugin.checkpoints.test_checkpoints import EXPERTS, write_experts

    write_experts(*EXPERTS["awq"], folder)
    with pytest.raises(Refusal, match="the quantised experts of"):
        _start(folder)


def moe_method(folder):
    from vllm.model_executor.layers.fused_moe import RoutedExperts

    ours, of_a_model = (type(name, (RoutedExperts,), {}) for name in ("Ours", "OfAModel"))
    RoutedExperts.register_oot(ours)
    assert isinstance(RoutedExperts.__new__(RoutedExperts), ours)
    assert not isinstance(of_a_model.__new__(of_a_model), ours)


def nixl_handshake(folder):
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker import compute_nixl_compatibility_hash

    transfer = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
    configs = (_arguments(folder, block_size=x, kv_transfer_config=transfer).create_engine_config() for x in (16, 32))
    assert len({compute_nixl_compatibility_hash(config, "CUSTOM") for config in configs}) == 1


def phimoe_head_bias(folder):
    assert _outcome("PhiMoEForCausalLM")["outcome"] == trial.WRONG


def quantized_embedding(folder):
    from tests.vllm_plugin.checkpoints.test_methods import write_one_layer

    write_one_layer(folder, "model.embed_tokens", 4, 32)
    with pytest.raises(Refusal, match="a Triton kernel, in compressed_tensors_embedding"):
        _start(folder)


def orphans(folder):
    from vllm.v1.engine.core import EngineCoreProc

    source = inspect.getsource(EngineCoreProc)
    assert not [word for word in ("parent_process", "getppid", "death_pipe", "PDEATHSIG") if word in source]


def request_checks(folder):
    build("qwen3").save_pretrained(folder)
    with pytest.raises(ValueError, match="Too many allowed token IDs"):  # That is from inside a step.
        _start(folder).generate({"prompt_token_ids": [1]}, SamplingParams(allowed_token_ids=[1] * 1025))


def router(folder):
    assert _outcome("Ernie4_5_MoeForCausalLM")["outcome"] == trial.WRONG


def auto_round(folder):
    from vllm.model_executor.layers.quantization.inc.schemes.inc_wna16_moe import INCWNA16MoEScheme

    with mock.patch("vllm.model_executor.layers.fused_moe.UnquantizedFusedMoEMethod") as plain:
        assert INCWNA16MoEScheme(mock.Mock()).get_method(mock.Mock()) is plain.return_value


def draft_states(folder):
    from vllm.model_executor.layers.mamba.abstract import get_mamba_num_speculative_blocks

    assert get_mamba_num_speculative_blocks(_arguments(folder).create_engine_config()) == 15


def expert_adapters(folder):
    build("mixtral").save_pretrained(folder)
    with pytest.raises(RuntimeError, match="modular kernel"):
        _start(folder, enable_lora=True)


def runner_classes(folder):
    hooks = {name for name in dir(Platform) if "runner" in name or "sampler" in name}
    assert hooks == {"uses_standalone_cpu_model_runner", "check_runner_kv_caches_multi_layer"}


def runner_features(folder):
    from vllm.sampling_params import BeamSearchParams

    with pytest.raises(ValueError, match="does not yet support: speculative decoding"):
        _arguments(folder).create_engine_config()
    os.environ["CPU_OPS_SPECULATE"] = "off"
    config = _arguments(folder).create_engine_config()
    config.speculative_config = mock.Mock()
    config.model_config.enable_prompt_embeds, config.model_config.logits_processors = True, ["a:B"]
    assert config._get_standalone_cpu_model_runner_unsupported_features() == list(PATCHES["runner_features"].SERVED)
    with pytest.raises(ValueError, match="speculative decoding"):
        BeamSearchParams(2, 2, allowed_token_ids=[5]).configure_logprobs(SamplingParams(), config)


def scalar_tails(folder):
    x, silu = torch.randn(1000, 3), torch.nn.functional.silu  # A row alone is shorter than a vector.
    assert not torch.equal(silu(x), torch.stack([silu(row) for row in x]))


def small_queues(folder):
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    assert MessageQueue(1, 1).buffer.total_bytes_of_buffer > 64 << 20


def saved_graph(folder):
    from vllm.compilation.counter import compilation_counter

    os.environ["VLLM_CACHE_ROOT"] = str(folder / "cache")
    build("granite", num_hidden_layers=1).save_pretrained(folder)
    for _ in range(2):
        _start(folder, enforce_eager=False).llm_engine.engine_core.shutdown()
    assert (compilation_counter.num_aot_compiles, compilation_counter.num_aot_artifacts_loaded) == (2, 0)


def saved_transformers_graph(folder):
    build("llama").save_pretrained(folder)
    [modules] = _start(folder).apply_model(lambda model: list(model.modules()))
    assert [x._allow_aot_compile for x in modules if "_allow_aot_compile" in vars(x)] == [False]


def stock_packing(folder):
    from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm

    layer = torch.nn.Linear(32, 32)
    dispatch_cpu_unquantized_gemm(layer, remove_weight=False)
    assert "aten::linear" in _aten_ops(layer.cpu_linear, torch.ones(2, 32), layer.weight, None)
    assert [name for name in dir(Platform) if "unquantized" in name] == []


def zen_platform(folder):
    assert kernels.ZentorchInt8LinearKernel.is_supported() == (False, "requires AMD Zen CPU.")


def zero_experts(folder):
    assert "vLLM's model calls" in _outcome("LongcatFlashForCausalLM")["detail"]


def built_kernels(folder):
    from torch._inductor import codecache, config, exc

    with config.patch({"cpp.cxx": (str(folder / "g++"),)}), pytest.raises(exc.InvalidCxxCompiler):
        codecache.CppPythonBindingsCodeCache.load_async("")  # It asks the compiler before it looks in its cache.


def compile_progress(folder):
    from vllm.compilation import monitor

    assert not re.search(r"Thread|Timer|tqdm", inspect.getsource(monitor.monitor_torch_compile))


def traced_sources(folder):
    from torch._dynamo.package import SourceInfo

    sources = SourceInfo(set())
    with mock.patch("inspect.getsourcelines", wraps=inspect.getsourcelines) as reads:
        sources.add_code(graph_key.__code__)
        sources.add_code(graph_key.__code__)
    assert reads.call_args_list.count(mock.call(graph_key.__code__)) == 2


def graph_key(folder):
    assert _arguments(folder).create_model_config().compile_factors()["model"] == str(folder)


def saved_checkpoints(folder):
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    assert "quant" not in inspect.getsource(DefaultModelLoader.get_all_weights)


def server_events(folder):
    assert not [name for name in dir(Platform) if re.search("http|server|frontend|app_state", name)]
