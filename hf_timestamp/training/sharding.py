"""FSDP2 for the time channel."""

from typing import Any

import torch

from ..modeling.channel import TimeChannel


def shard_time_channel(model: Any, **fsdp_options: Any) -> None:
    """Makes the time channel an FSDP2 unit of its own, in float32. Call it before the rest of the model is sharded.

    Under the model's bfloat16 policy, λ = 0.999 would round to 1.
    """
    # Some builds of torch have no distributed package.
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    for channel in model.modules():
        if isinstance(channel, TimeChannel) and not isinstance(channel, FSDPModule):
            fully_shard(channel, mp_policy=MixedPrecisionPolicy(param_dtype=torch.float32), **fsdp_options)
            register_fsdp_forward_method(channel, "readings")
