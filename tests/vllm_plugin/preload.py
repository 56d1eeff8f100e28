"""Importing this does once, in the fork server, what every engine would otherwise do whatever its model."""

import gc
import importlib
import os

INHERITED = set(os.environ)  # From whichever test came first.

for _name in (
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.models.transformers",
    "cpu_ops._vllm_plugin.worker.worker",
    "torch._inductor.compile_fx",
):
    importlib.import_module(_name)


def _warm_up_inductor():
    """Before its first graph, Inductor probes the compiler, hashes its own source and traces its patterns."""
    import torch
    from torch._inductor import codecache, cpu_vec_isa
    from torch._inductor.fx_passes import joint_graph, post_grad, pre_grad

    cpu_vec_isa.valid_vec_isa_list()
    codecache.torch_key()
    pre_grad.lazy_init()
    joint_graph.lazy_init(torch.device("cpu"))
    post_grad.lazy_init()
    # vLLM gives each model a cache of its own, but the tests' models share many of their C++ kernels.
    # A test that names a cache gets what vLLM gives.
    of_model = codecache.cache_dir
    codecache.cache_dir = lambda: of_model() if "VLLM_CACHE_ROOT" in os.environ else codecache.default_cache_dir()


_warm_up_inductor()

# vLLM collects garbage several times as it starts, and unfreezes and collects as it ends. Each time would visit all of
# these objects, and so copy their pages.
gc.freeze()
gc.unfreeze = lambda: None
