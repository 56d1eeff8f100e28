"""Tunes glibc's malloc, where stock vLLM asks for tcmalloc to be preloaded. Other C libraries are left alone."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_libc = ctypes.CDLL(None)


def release_free_memory() -> None:
    """Returns what has been freed to the system, wherever in the heap it lies."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def keep_activations_mapped() -> None:
    """By default large tensors are unmapped when freed, and every layer faults its pages in again."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it takes.
        _libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
