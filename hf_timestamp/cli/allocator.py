"""How the commands' own process gets its memory. The library never touches this."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """glibc hands large blocks back when they are freed, and a CPU then spends much of each step faulting them in."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # read when torch loads
    if platform.libc_ver()[0] == "glibc" and os.environ.get("KF", "1") == "1":
        for setting in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 2**30)
