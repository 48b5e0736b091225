"""An output head whose `weights` are blocks of columns: the backbone's own, and any lexicon's.

Joining them would copy the head in every step, and give a frozen one a gradient.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor


def column_blocks(weights: Sequence[Tensor]) -> list[slice]:
    """The columns of the hidden states that each block reads."""
    edges = accumulate((weight.shape[1] for weight in weights), initial=0)
    return [slice(start, stop) for start, stop in pairwise(edges)]


def head_product(states: Tensor, weights: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
    """h·Wᵀ (states, tokens)."""
    first, *others = column_blocks(weights)
    product = torch.mm(states[:, first], weights[0].T, out=out)
    for columns, weight in zip(others, weights[1:], strict=True):
        product.addmm_(states[:, columns], weight.T)
    return product


def head_rows(weights: Sequence[Tensor], tokens: Tensor) -> Tensor:
    """The whole rows of these tokens."""
    return torch.cat([weight.index_select(0, tokens) for weight in weights], dim=-1)
