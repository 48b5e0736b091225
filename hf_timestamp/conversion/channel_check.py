"""Whether a device keeps time exact. One that cuts int64 short somewhere would give no error, only wrong dates."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..modeling.time_attention import elapsed_us
from ..modeling.time_channel import TimeChannel
from ..modeling.time_encoding import spread_times
from ..modeling.time_lexicon import CountedLexicon

CHECKED_TIMES = 7
# Shares of how much the outputs differ from time to time, and of their size. A wrong time moves them by all of the
# first; the last bit of a frequency in the papers' fastest band moves them by some of it.
SPREAD_TOLERANCE = 0.25
SIZE_TOLERANCE = 0.005


@contextmanager
def perturbed(module: Any, size: float = 0.05) -> Iterator[None]:
    """Moves the weights off their zero start, which would hide every fault, and then puts them back."""
    weights = [] if module is None else [weight.data for weight in module.parameters()]
    if isinstance(getattr(module, "lexicon", None), CountedLexicon):
        weights.append(module.lexicon.log_ratios)
    saved = [weight.clone() for weight in weights]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in weights:
            weight += size * torch.randn(weight.shape, generator=generator).to(weight)
        yield
    finally:
        for weight, value in zip(weights, saved, strict=True):
            weight.copy_(value)


def _responses(channel: TimeChannel, times: Tensor, as_row: bool) -> list[Tensor]:
    """What the channel makes of each time. A row shares the work of equal times, and a column does not."""
    is_first = torch.arange(len(times), device=times.device) == 0
    elapsed = elapsed_us(times[None], is_first[None], unordered=False)
    shape = (1, -1) if as_row else (-1, 1)
    output = channel(times.view(shape), torch.zeros_like(times).view(shape), is_first.view(shape), elapsed.view(shape))
    parts = output.input_shift, output.output_shift, output.angles, output.elapsed_angles
    return [part.flatten(0, 1).cpu().double() for part in parts if part is not None]


@torch.no_grad()
def check_time_on_device(channel: TimeChannel, device: torch.device) -> None:
    """Refuses a device on which a copy of the channel reads times otherwise than the CPU does, one at a time."""
    channel = copy.deepcopy(channel).eval().cpu()
    times = spread_times(channel.config, CHECKED_TIMES)
    with perturbed(channel):
        expected = _responses(channel, times, as_row=False)
        found = _responses(channel.to(device), times.to(device), as_row=True)
    for ours, exact in zip(found, expected, strict=True):
        tolerance = SPREAD_TOLERANCE * (exact - exact.mean(0)).norm() + SIZE_TOLERANCE * exact.norm()
        if not (ours - exact).norm() <= tolerance:
            raise ValueError(
                f"On the device {device}, torch {torch.__version__} does not keep times exact, so the model would "
                "read wrong dates. Use another device, or another release of torch."
            )
