"""How an update's `LowRank` reaches a backbone's linear layers.

Keywords travel as far as a layer's attention, and never to its MLP. So each attention module hands the keyword on to
the linear layers that run after it in the same layer and thread. A checkpointed layer that runs again does so again,
and nothing is read that another call has left.
"""

import threading
from typing import Any

from torch import Tensor, nn

from .configuration_timestamp import TimestampConfig
from .time_update import LowRank

LOW_RANK_KEYWORD = "time_low_rank"


class _RunningLayer(threading.local):
    low_rank: LowRank | None = None


_running_layer = _RunningLayer()


def _hand_on(attention: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    """An attention module's pre-hook."""
    if LOW_RANK_KEYWORD not in kwargs:
        raise ValueError(f"No `timestamps` reached this {type(attention).__name__}, so time would have no effect.")
    _running_layer.low_rank = kwargs[LOW_RANK_KEYWORD]


def _let_go(decoder: nn.Module, args: tuple, output: Any) -> None:
    """The decoder's forward hook."""
    _running_layer.low_rank = None


class _AddLowRank:
    """A linear layer's forward hook."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __call__(self, linear: nn.Module, args: tuple, output: Tensor) -> Tensor:
        low_rank = _running_layer.low_rank
        if low_rank is None:
            return output
        inputs = args[0]
        if low_rank.batched is not None:
            down, up = low_rank.batched[self.index]
            if inputs.dtype is output.dtype is up.dtype and inputs.device == up.device:
                return output.baddbmm_(inputs.bmm(down), up)
        columns = inputs @ low_rank.down[self.index].to(inputs)
        if low_rank.gates is not None:
            columns = columns * low_rank.gates.to(columns)
        return output + nn.functional.linear(columns, low_rank.up[self.index].to(columns)).to(output.dtype)


def updated_linears(decoder: Any, config: TimestampConfig) -> list[Any]:
    """The linear layers that updates change, from under any adapter."""
    layers = [decoder.get_submodule(name) for name, _, _ in config.updated_linears]
    return [layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer for layer in layers]


def attach_update_hooks(decoder: Any, config: TimestampConfig) -> None:
    """Hooks the modules that lack a hook. A quantiser replaces the linear layers while a model loads."""
    for index, linear in enumerate(updated_linears(decoder, config)):
        if not any(isinstance(hook, _AddLowRank) for hook in linear._forward_hooks.values()):
            linear.register_forward_hook(_AddLowRank(index))
    if config.updated_attentions and not hasattr(decoder, "_hands_on_updates"):
        decoder._hands_on_updates = True
        decoder.register_forward_hook(_let_go, always_call=True)
        for name in config.updated_attentions:
            decoder.get_submodule(name).register_forward_pre_hook(_hand_on, with_kwargs=True)
