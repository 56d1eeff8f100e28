"""Drops the lines of vLLM's log that are untrue or useless under cpu-ops.

Way out: vLLM leaves its advice for GPUs and for its own CPU build to those platforms.
"""

import logging

# The module that logs each line, and a part of its message.
LINES = (
    ("torch.utils.cpp_extension", "No CUDA runtime is found"),
    ("torch._library.triton", "Triton not available"),
    # vLLM says this of the compilation mode that it has itself chosen for CPUs, which does use Inductor.
    ("vllm.config.vllm", "Inductor compilation was disabled by user settings"),
    # CPU_OPS_SPECULATE is such a method, and we test it on the vLLM that we serve.
    ("vllm.config.speculative", "Using custom speculative method"),
    # This is advice for a GPU's batches.
    ("vllm.config.vllm", "This may lead to suboptimal"),
    # vLLM has itself chosen the dtype, and said so once. It repeats that for each tensor of a float32 checkpoint.
    ("vllm.model_executor.models.utils", "Attempted to load weight"),
    # It says this also when it loads a saved graph. We say when it compiles.
    ("vllm.v1.worker.cpu.standalone_model_runner", "Warming up model for the compilation"),
    # Our worker needs nothing preloaded.
    ("vllm.v1.worker.cpu_worker", "not found in LD_PRELOAD"),
    ("vllm.v1.worker.cpu_worker", "without Intel OpenMP in"),
    # The size of the KV cache is often our default, and not the user's choice.
    ("vllm.v1.worker.cpu_worker", "Explicitly set ("),
    # vLLM wants one CPU thread for serving, which suits a GPU. Its own CPU worker then keeps them all.
    ("vllm.utils.torch_utils", "Reducing Torch threads"),
    ("vllm.utils.torch_utils", "is set; leaving Torch threads"),
    ("vllm.v1.worker.cpu_worker", "`torch.set_num_threads` after the thread binding"),
)


def _is_helpful(record: logging.LogRecord) -> bool:
    return not any(record.name == name and words in record.getMessage() for name, words in LINES)


def _is_about_installed_module(record: logging.LogRecord) -> bool:
    """vLLM says that the optional module "a.b" "is installed but failed to import" even if "a" is not installed."""
    missing = [x.name for x in record.args or () if isinstance(x, ModuleNotFoundError)]
    return not any(f"module {name}." in record.getMessage() for name in missing)


def apply() -> None:
    logging.getLogger("vllm.utils.import_utils").addFilter(_is_about_installed_module)
    for name, _ in LINES:
        logging.getLogger(name).addFilter(_is_helpful)
