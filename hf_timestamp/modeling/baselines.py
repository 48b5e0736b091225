"""The encodings that ours is measured against. Each takes int64 microseconds (...) to (..., d), as ours does."""

import math

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .clock import CYCLE_SECONDS, cycle_features, reduce_phase
from .configuration_timestamp import TimeConfig
from .encoding import TimeEncoding, normalise
from .layers import Dense, KeepsFloat32


class Sinusoids(KeepsFloat32):
    """Fixed (sin, cos) pairs, with periods in equal ratios from twice the range down to a thousandth of it."""

    def __init__(self, config: TimeConfig) -> None:
        super().__init__()
        self.config = config

    def forward(self, times: Tensor) -> Tensor:
        x = normalise(times, self.config)[..., None]
        turns = torch.logspace(math.log10(0.5), 3, self.config.encoding_dim // 2, dtype=x.dtype, device=x.device)
        phase = reduce_phase(2 * math.pi * turns * x, times.float())
        return torch.cat([phase.sin(), phase.cos()], dim=-1)


class Time2Vec(KeepsFloat32):
    """[ω₀·x + φ₀, sin(ω·100x + φ)] on x = τ_norm, with ω and φ learned from a standard normal start.

    On raw seconds it learns nothing; the factor of 100 lets it start with up to about 40 cycles in the range.
    """

    def __init__(self, config: TimeConfig) -> None:
        super().__init__()
        self.config = config
        self.frequency = nn.Parameter(torch.empty(config.encoding_dim))
        self.phase = nn.Parameter(torch.empty(config.encoding_dim))

    def reset_parameters(self) -> None:
        init.normal_(self.frequency)
        init.normal_(self.phase)

    def forward(self, times: Tensor) -> Tensor:
        scaled = normalise(times, self.config)[..., None].to(self.phase) * self.frequency
        return torch.cat([scaled[..., :1] + self.phase[:1], torch.sin(100 * scaled[..., 1:] + self.phase[1:])], dim=-1)


class Calendar(KeepsFloat32):
    """A linear map of τ_norm and of the place in the second, minute, hour, day, week, month and year."""

    def __init__(self, config: TimeConfig) -> None:
        super().__init__()
        self.config = config
        self.mix = Dense(2 * len(CYCLE_SECONDS) + 1, config.encoding_dim)

    def forward(self, times: Tensor) -> Tensor:
        features = [*cycle_features(times, list(CYCLE_SECONDS.values())), normalise(times, self.config)]
        return self.mix(torch.stack(features, dim=-1).to(self.mix.weight))


BASELINES = {"none": None, "sinusoids": Sinusoids, "time2vec": Time2Vec, "calendar": Calendar}


def build_encoding(config: TimeConfig) -> nn.Module | None:
    kind = BASELINES.get(config.encoding, TimeEncoding)
    return None if kind is None else kind(config)
