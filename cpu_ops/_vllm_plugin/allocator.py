"""Tunes glibc's malloc, where stock vLLM asks for tcmalloc to be preloaded. Other C libraries are left alone."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_libc = ctypes.CDLL(None)


def release_free_memory() -> None:
    """Returns freed memory to the system, even from the middle of the heap."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def keep_activations_mapped() -> None:
    """Keeps freed tensors in the heap. By default large ones are unmapped, and every layer faults in new pages."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The largest threshold that glibc accepts.
        _libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
