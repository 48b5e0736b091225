"""Small layers that carry their own initial values."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .clock import to_float64


class Dense(nn.Module):
    """A linear layer that starts uniform in ±`bound`: torch's usual start by default, and all zero for 0.

    It is not an `nn.Linear`, so LoRA's "all-linear" and the quantisers pass it by.
    """

    def __init__(self, inputs: int, outputs: int, bound: float | None = None, bias: bool = True) -> None:
        super().__init__()
        self.in_features, self.bound = inputs, inputs**-0.5 if bound is None else bound
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.bias = nn.Parameter(torch.empty(outputs)) if bias else None
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.weight, self.bias)

    def reset_parameters(self) -> None:
        # These functions skip tensors that were loaded from a checkpoint.
        init.uniform_(self.weight, -self.bound, self.bound)
        if self.bias is not None:
            bound = self.in_features**-0.5 if self.bound else 0.0
            init.uniform_(self.bias, -bound, bound)


class SpectralDense(Dense):
    """x ↦ (W / σ(W)) x + b, where σ is the largest singular value."""

    def forward(self, input: Tensor) -> Tensor:
        # Ten squarings are 1,024 power iterations. Unlike torch's spectral_norm, they keep no state between calls.
        gram = self.weight.T @ self.weight
        with torch.no_grad():
            projector = gram / gram.trace()
            for _ in range(10):
                projector = projector @ projector
                projector = projector / projector.trace()
        return nn.functional.linear(input, self.weight * (projector * gram).sum().rsqrt(), self.bias)


class Ramps(nn.Module):
    """For each span (a, b), a straight line from 0 at a to 1 at b, level outside: (...) to float64 (..., n)."""

    ends_us: Tensor

    def __init__(self, spans_us: list[list[int]]) -> None:
        super().__init__()
        self.spans_us = spans_us
        self.register_buffer("ends_us", torch.empty(len(spans_us), 2, dtype=torch.int64), persistent=False)

    def reset_parameters(self) -> None:
        init.copy_(self.ends_us, torch.tensor(self.spans_us))

    def forward(self, times: Tensor) -> Tensor:
        start, end = self.ends_us.unbind(-1)
        return (to_float64(times[..., None] - start) / to_float64(end - start)).clamp(0, 1)


class KeepsFloat32(nn.Module):
    """Follows `.to(device)` but not `.half()` or `.to(torch.bfloat16)`, which would round frequencies and λ away."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            narrowed = tensor.dtype == torch.float32 and result.dtype in (torch.float16, torch.bfloat16)
            return tensor.to(result.device) if narrowed else result

        super()._apply(convert, recurse)
        return self


def reset_module(module: nn.Module) -> None:
    """The `_init_weights` of our models: each module knows its own start."""
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()  # type: ignore[operator]
