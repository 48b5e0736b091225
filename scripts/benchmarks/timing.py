"""Clocks, fresh processes and peak memory. It imports no torch, so that a child can set its allocator first."""

import ctypes
import os
import platform
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd


def now() -> float:
    """The time once a GPU, if one is in use, has caught up."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(task: Callable[[], Any]) -> float:
    started = now()
    task()
    return now() - started


def in_turn(tasks: dict[str, Callable[[], Any]], repeats: int) -> pd.DataFrame:
    """What each task returns in each round. They take turns to go first, so a drifting machine favours none."""
    names = list(tasks)
    orders = (names[n % len(names) :] + names[: n % len(names)] for n in range(repeats))
    return pd.DataFrame([{name: tasks[name]() for name in order} for order in orders], columns=names)


def peak_mb() -> float:
    """This process's most resident memory, or its GPU's most allocated."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 1e6
    if (status := Path("/proc/self/status")).exists():  # on Linux, getrusage would count the parent's peak too
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def use_huge_pages() -> None:
    """What our command does for itself, before torch loads."""
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"


def keep_freed_memory() -> None:
    """Stops glibc from handing large blocks back, which speeds up a step that builds all the logits."""
    if platform.libc_ver()[0] == "glibc":
        for threshold in (-1, -3):  # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD
            ctypes.CDLL(None).mallopt(threshold, 2**30)


def _quietly() -> None:
    os.environ |= {"TQDM_DISABLE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn"), _quietly) as pool:
        return pool.submit(function, *args).result()
