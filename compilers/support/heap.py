"""The C library's heap, from which torch takes the CPU's tensors."""

import ctypes
import sys


def return_free_pages() -> None:
    """glibc keeps freed blocks that lie between live ones, and seldom reuses them for tensors, which are aligned."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
