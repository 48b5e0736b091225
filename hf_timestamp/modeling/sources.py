"""The trust triplet's slots beside the content: time, source and their product."""

import torch
from torch import Tensor

UNKNOWN_SOURCE = 0  # the row that unseen, rare and missing sources share


def triplet(time: Tensor | None, source: Tensor | None, product: bool = True) -> Tensor:
    """[e(τ); s; e(τ) ⊙ s] (..., 3d), or those of the slots that exist."""
    if time is not None and source is not None and product:
        return torch.cat([time, source, time * source], dim=-1)
    return torch.cat([slot for slot in (time, source) if slot is not None], dim=-1)
