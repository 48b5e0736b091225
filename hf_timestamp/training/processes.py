"""Training in several processes: who waits for whom, and which kinds are supported."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from transformers import TrainingArguments

PREPARING_TIMEOUT = timedelta(days=2)


def asks_for_fsdp(args: TrainingArguments) -> bool:
    """Whether the arguments or Accelerate's config do."""
    return bool(args.fsdp) or parse_flag_from_env("ACCELERATE_USE_FSDP")


def refuse_deepspeed(deepspeed_config: Any) -> None:
    """Stops a run that has such a config, or that Accelerate launched for DeepSpeed."""
    if deepspeed_config or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        raise ValueError("DeepSpeed is not supported: it casts the time channel to half precision. Use FSDP2 or DDP.")


@contextmanager
def first_process_first(args: TrainingArguments) -> Iterator[None]:
    """Each machine's first process fills the caches for the others, however long its downloads and tokenising take.

    The waiting is in a group of its own, so a hang in training is still caught after `ddp_timeout`.
    """
    if args.world_size == 1:
        yield
        return
    group = torch.distributed.new_group(timeout=PREPARING_TIMEOUT)
    torch.distributed.barrier(group)  # NCCL connects a group at its first use, under the usual timeout
    is_first = args.local_process_index == 0
    if not is_first:
        torch.distributed.barrier(group)
    try:
        yield
    finally:
        if is_first:
            torch.distributed.barrier(group)
    torch.distributed.barrier(group)
    torch.distributed.destroy_process_group(group)
