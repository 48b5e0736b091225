"""Exact arithmetic on times: int64 until the origin is subtracted, float64 until a phase is reduced."""

import math

import torch
from torch import Tensor

UNKNOWN_TIME = -(2**63)  # the same bits as NumPy's NaT
SECOND_US = 1_000_000
DAY_US = 86_400 * SECOND_US

CYCLE_SECONDS = {"second": 1.0, "minute": 60.0, "hour": 3600.0, "day": 86_400.0, "week": 604_800.0}
CYCLE_SECONDS |= {"month": 2_629_746.0, "year": 31_556_952.0}  # the Gregorian means


def to_float64(values: Tensor) -> Tensor:
    """Apple's GPUs have no float64, so there the exact step runs on the CPU."""
    return (values.cpu() if values.is_mps else values).double()


def reduce_phase(phase: Tensor, like: Tensor) -> Tensor:
    """A float64 phase, reduced mod 2π and only then cast to the dtype and device of `like`."""
    return torch.remainder(phase, 2 * math.pi).to(like.dtype).to(like.device)


def cycle_features(times: Tensor, cycles_seconds: list[float]) -> list[Tensor]:
    """cos(2πT/τ) and sin(2πT/τ) for each period τ, float64. The integer remainder keeps them exact in any year."""
    periods_us = [round(seconds * SECOND_US) for seconds in cycles_seconds]
    phases = [to_float64(times % period_us) * (2 * math.pi / period_us) for period_us in periods_us]
    return [wave for phase in phases for wave in (phase.cos(), phase.sin())]


def check_timestamps(timestamps: object, name: str = "timestamps") -> None:
    if not isinstance(timestamps, Tensor) or timestamps.dtype != torch.int64:
        found = timestamps.dtype if isinstance(timestamps, Tensor) else type(timestamps).__name__
        raise TypeError(
            f"`{name}` must be an int64 tensor of microseconds since 1970, not {found}: floats lose whole seconds. "
            'The processor makes one from dates, with return_tensors="pt".'
        )


def distinct(values: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct values (n,), and the index of each input among them.

    A compiled graph needs fixed shapes, and one column has nothing to share, so those keep every value.
    """
    if torch.compiler.is_compiling() or values.shape[-1] == 1:
        return values.flatten(), torch.arange(values.numel(), device=values.device).view(values.shape)
    found, index = torch.unique(values, return_inverse=True)
    return found, index
