"""The lexicon: how much more or less likely each common token is at a given time."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .configuration_timestamp import TimestampConfig
from .layers import Ramps


class Usage(NamedTuple):
    """The lexicon's part of the logits, as the factors of features @ weightᵀ."""

    features: Tensor  # (batch, length, columns)
    weight: Tensor  # (tokens, columns)
    tokens: Tensor
    product: Tensor | None = None

    def multiplied(self) -> "Usage":
        """For features of length 1, which then serve any number of tokens."""
        return self._replace(product=self.features @ self.weight.T)

    def add_to(self, logits: Tensor, keep: int | Tensor | None = None) -> Tensor:
        """`keep` is the `logits_to_keep` that gave these logits."""
        shifts = self.product
        if shifts is None:
            features = self.features[:, keep] if isinstance(keep, Tensor) else self.features[:, -logits.shape[1] :]
            shifts = features @ self.weight.T
        shape = (*logits.shape[:-1], -1)
        add = logits.scatter_add if logits.requires_grad else logits.scatter_add_  # FSDP hooks the head's own output
        return add(-1, self.tokens.to(logits.device).expand(shape), shifts.to(logits).expand(shape))

    def widen(self, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Hidden states and an output weight whose product holds the lexicon, for a loss that builds no logits."""
        columns = weight.new_zeros(len(weight), self.weight.shape[1])
        columns = columns.index_copy(0, self.tokens.to(weight.device), self.weight.to(weight))
        return torch.cat([hidden, self.features.to(hidden)], dim=-1), torch.cat([weight, columns], dim=-1)


class Lexicon(nn.Module):
    """A token's logit gains w₀ + Σⱼ wⱼ·(rⱼ(τ) − r̄ⱼ), where the ramp rⱼ climbs from 0 to 1 between two knots.

    That is a broken line through time. Its weights are steps, not heights, so what one year teaches carries on to the
    next. An unknown time gets w₀, the mean over the training events.
    """

    tokens: Tensor

    def __init__(self, config: TimestampConfig) -> None:
        super().__init__()
        self.first_spans = len(config.spans_us)
        self.ramps = Ramps(config.spans_us + config.added_spans_us)
        self.weight = nn.Parameter(torch.empty(config.lexicon_size, 1 + len(self.ramps.spans_us)))
        self.register_buffer("tokens", torch.empty(config.lexicon_size, dtype=torch.int64))

    def reset_parameters(self) -> None:
        init.zeros_(self.weight)
        init.copy_(self.tokens, torch.arange(len(self.tokens)))

    def forward(self, times: Tensor, known: Tensor, index: Tensor) -> Usage:
        ramps = self.ramps(times).to(self.weight)
        means = (1 - (torch.arange(ramps.shape[1], device=ramps.device) + 0.5) / self.first_spans).clamp(min=0)
        features = nn.functional.pad((ramps - means) * known[:, None], (1, 0), value=1.0)
        # The clone outlives the forward pass, after which FSDP and offloading take the parameter away.
        return Usage(features[index], self.weight.clone(), self.tokens.long())
