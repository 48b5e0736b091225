"""Makes room for the training steps, in which a run's memory peaks."""

import ctypes
import platform

import pyarrow as pa


def release_freed_memory() -> None:
    """Hands back what tokenising and counting have freed. The allocators keep it, and large tensors cannot reuse it."""
    pa.default_memory_pool().release_unused()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
