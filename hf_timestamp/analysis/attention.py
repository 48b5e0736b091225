"""Reads where a few tokens attend, on any backbone, without keeping any layer's full attention matrix."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SOFTMAXES = (nn.functional.softmax, torch.softmax, Tensor.softmax)


def _sdpa_rows(
    rows: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The weights (batch, heads, rows, keys) that `scaled_dot_product_attention` uses for those queries."""
    key = key.float().repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    logits = query[:, :, rows].float() @ key.mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        logits.masked_fill_(torch.arange(key.shape[2], device=key.device) > rows[:, None], -torch.inf)
    if attn_mask is not None:
        mask = attn_mask.expand(*attn_mask.shape[:-2], query.shape[2], -1)[..., rows, :]
        logits = logits.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else logits + mask
    return logits.softmax(-1)


class AttentionTap(TorchFunctionMode):
    """While it is entered, sums the attention that `rows` pay in one unpadded row of `length` tokens.

    It watches this thread's calls to torch, so the model is not touched and its attention kernel stays the same.
    """

    def __init__(self, rows: Tensor, length: int) -> None:
        super().__init__()
        self.rows, self.length = rows, length
        self.layers: list[Tensor] = []

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is nn.functional.scaled_dot_product_attention and result.shape[-2] == self.length:
            self._add(_sdpa_rows(self.rows.to(result.device), *args, **kwargs or {}))
        elif func in _SOFTMAXES and self._is_attention(result):
            self._add(result[..., self.rows.to(result.device), : self.length])
        return result

    def _is_attention(self, weights: Tensor) -> bool:
        """Whether a softmax is eager causal attention, not a router's. A learned sink is one more key."""
        square = weights.shape[-2:] in ((self.length, self.length), (self.length, self.length + 1))
        return square and not weights[..., 0, 1 : self.length].any()

    def _add(self, weights: Tensor) -> None:
        self.layers.append(weights.float().flatten(0, -2).mean(0).cpu())

    def mean(self) -> Tensor:
        """The weight on each token (length,), averaged over layers, heads and rows."""
        if not self.layers:
            raise ValueError(
                'No attention could be read from this model. If it has any, load it with attn_implementation="sdpa".'
            )
        return torch.stack(self.layers).mean(0)
