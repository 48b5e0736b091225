"""The angles that time adds to RoPE. An offset is Θ − p·θ, which `rotary.py` adds to the backbone's own angle."""

import math

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .clock import DAY_US, cycle_features, reduce_phase, to_float64
from .configuration_timestamp import TimestampConfig
from .encoding import normalise
from .layers import Dense

WIDTH = 64
SIREN_OMEGA_0 = 10.0
FIXED_POSITIONS_PER_DAY = 0.01


class SirenAngles(nn.Module):
    """SIREN-RoPE: Θ = f(T)·ω + λ·p·θ, with f = f_sin + f_DNN."""

    def __init__(self, config: TimestampConfig) -> None:
        super().__init__()
        self.config = config
        inputs = 2 * len(config.cycles_seconds) + 1
        self.tap = nn.Identity()  # where `inspect` hooks in to hold a feature still
        self.siren = nn.ModuleList(
            [Dense(inputs, WIDTH, bound=1 / inputs), Dense(WIDTH, WIDTH, bound=(6 / WIDTH) ** 0.5 / SIREN_OMEGA_0)]
        )
        self.relu = nn.Sequential(Dense(inputs, WIDTH), nn.ReLU(), Dense(WIDTH, WIDTH), nn.ReLU())
        # The last layers of both branches, side by side. They start at zero: ω = π on a random f ruins a trained model.
        self.head = Dense(2 * WIDTH, config.rope_pairs, bound=0.0)
        self.omega = nn.Parameter(torch.empty(config.rope_pairs))
        self.lambda_minus_one = nn.Parameter(torch.empty(1))  # near 0 a float resolves far smaller steps than near 1

    def reset_parameters(self) -> None:
        init.constant_(self.omega, math.pi)
        init.zeros_(self.lambda_minus_one)

    def features(self, times: Tensor) -> Tensor:
        """t(T) = [cos(2πT/τ), sin(2πT/τ) for each cycle τ; T_normalised] (n, 2·cycles + 1)."""
        columns = cycle_features(times, self.config.cycles_seconds)
        trend = normalise(times, self.config)
        columns.append(trend if self.config.angles == "paper003" else 2 * trend.clamp(0, 1) - 1)
        return torch.stack(columns, dim=-1).to(self.omega)

    def forward(self, times: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
        """f(T)·ω (n, pairs), and λ − 1. An unknown time gets the head's bias alone."""
        features = periodic = self.tap(self.features(times))
        for layer in self.siren:
            periodic = torch.sin(SIREN_OMEGA_0 * layer(periodic))
        hidden = torch.cat([periodic, self.relu(features)], dim=-1) * known[:, None]
        # The clone outlives the forward pass, after which FSDP and offloading take the parameter away.
        return self.head(hidden) * self.omega, self.lambda_minus_one.clone()


def siren_offset(temporal: Tensor, lambda_minus_one: Tensor, positions: Tensor, theta: Tensor) -> Tensor:
    """Θ − p·θ = f(T)·ω + (λ − 1)·p·θ (batch, length, pairs)."""
    return temporal[..., : len(theta)] + lambda_minus_one * positions[..., None] * theta


def fixed_offset(since_origin_us: Tensor, theta: Tensor) -> Tensor:
    """Θ − p·θ (batch, length, pairs) in the fixed schedule, Θ = (p + 0.01 × days since the origin)·θ."""
    return reduce_phase(to_float64(since_origin_us) * (FIXED_POSITIONS_PER_DAY / DAY_US) * to_float64(theta), theta)
