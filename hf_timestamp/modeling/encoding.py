"""The gated dual-pathway time encoding: e(τ) = g₀·u + g₁·v, from a trend u and a bank of oscillators v."""

import math

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .clock import DAY_US, SECOND_US, reduce_phase, to_float64
from .configuration_timestamp import TimeConfig
from .layers import Dense, KeepsFloat32, Ramps, SpectralDense

PAPER_BANDS = ((-20.0, -10.0), (-10.0, 0.0), (0.0, 6.0), (6.0, 12.0))  # log of radians per second
PAPER_EPSILON = 1e-8
SLOWEST_DRIFT_TURNS = 0.5


class FittedBank(nn.Module):
    """sin(τ·ω + φ) with periods that the corpus can resolve, and τ measured from the middle of its range.

    Oscillators come in quadrature pairs. The first pairs sit on the true cycles and run on for ever. The rest describe
    drift, which says nothing about other years, so they hold their value outside the training range. With knots,
    drift's clock is half calendar and half a count of the training events, so it resolves the busy years more finely.
    """

    period_us: Tensor

    def __init__(self, config: TimeConfig) -> None:
        super().__init__()
        self.config = config
        self.log_frequency = nn.Parameter(torch.empty(config.encoding_dim))
        self.phase = nn.Parameter(torch.empty(config.encoding_dim))
        self.ramps = Ramps(config.spans_us) if config.knots_us else None
        # Not saved: loading in half precision would cast it to float32. The config gives it back exactly.
        self.register_buffer("period_us", torch.empty(config.encoding_dim, dtype=torch.int64), persistent=False)

    def reset_parameters(self) -> None:
        config, pairs = self.config, self.config.encoding_dim // 2
        drifts = pairs - len(config.cycles_seconds)
        periods = [seconds * SECOND_US for seconds in config.cycles_seconds]
        ratio = config.drift_turns / SLOWEST_DRIFT_TURNS
        periods += [config.range_us / SLOWEST_DRIFT_TURNS / ratio ** (i / (drifts - 1)) for i in range(drifts)]
        init.copy_(self.period_us, torch.tensor([max(round(period), 1) for period in periods]).repeat_interleave(2))
        init.zeros_(self.log_frequency)
        init.copy_(self.phase, torch.tensor([0.0, math.pi / 2]).repeat(pairs))

    def frequencies(self) -> Tensor:
        """ω = ω₀·exp(f / (1 + ω₀·range/4)) in radians per second, float64 (d,).

        The divisor makes a step in f move every oscillator's phase by about as much, however fast it turns.
        """
        start = 2 * math.pi * SECOND_US / to_float64(self.period_us)
        return start * torch.exp(to_float64(self.log_frequency) / (1 + start * self.config.range_us / SECOND_US / 4))

    def forward(self, times: Tensor, drift_times: Tensor) -> Tensor:
        first, range_us = self.config.origin_us, self.config.range_us
        is_cycle = torch.arange(len(self.phase), device=times.device) < 2 * len(self.config.cycles_seconds)
        held = drift_times.clamp(first, first + range_us)
        if self.ramps is not None:
            held = (held + first + (self.ramps(held).mean(-1) * range_us).long().to(held.device)) // 2
        centred = torch.where(is_cycle, times[..., None], held[..., None]) - (first + range_us // 2)
        return oscillate(self, to_float64(centred) / SECOND_US)


class PaperBank(nn.Module):
    """sin(τ·exp(f)·α + φ), with f drawn from the papers' four bands.

    τ is τ_norm·Δτ in paper 000, and raw seconds since 1970 in paper 002.
    """

    def __init__(self, config: TimeConfig) -> None:
        super().__init__()
        self.config = config
        self.log_frequency = nn.Parameter(torch.empty(config.encoding_dim))
        self.frequency_scale = nn.Parameter(torch.empty(1))
        self.phase = nn.Parameter(torch.empty(config.encoding_dim))

    def reset_parameters(self) -> None:
        bands = [torch.empty(len(self.phase) // 4, dtype=torch.float32).uniform_(*band) for band in PAPER_BANDS]
        init.copy_(self.log_frequency, torch.cat(bands))
        init.ones_(self.frequency_scale)
        init.normal_(self.phase)

    def frequencies(self) -> Tensor:
        """exp(f)·α in radians per second, float64 (d,)."""
        return torch.exp(to_float64(self.log_frequency)) * to_float64(self.frequency_scale)

    def forward(self, times: Tensor, drift_times: Tensor) -> Tensor:
        if self.config.encoding == "paper002":
            seconds = to_float64(times) / SECOND_US
        else:
            seconds = normalise(times, self.config) * (self.config.range_us / SECOND_US)
        return oscillate(self, seconds[..., None])


def oscillate(bank: FittedBank | PaperBank, seconds: Tensor) -> Tensor:
    """sin(τ·ω + φ) (..., d), from float64 seconds."""
    if "naive_normalisation" in bank.config.ablations:
        seconds = seconds * (SECOND_US / bank.config.range_us)
    return torch.sin(reduce_phase(seconds * bank.frequencies(), bank.phase) + bank.phase)


def normalise(times: Tensor, config: TimeConfig) -> Tensor:
    """τ_norm = (τ − τ_min) / (Δτ + ε), float64."""
    return to_float64(times - config.origin_us) / (config.range_us + PAPER_EPSILON * SECOND_US)


def spread_times(config: TimeConfig, count: int) -> Tensor:
    """Times that cover the training range evenly. Golden-ratio steps fall in step with no cycle."""
    fractions = torch.arange(count, dtype=torch.float64) * (5**0.5 - 1) / 2 % 1
    return config.origin_us + (fractions * config.range_us).long()


class TimeEncoding(KeepsFloat32):
    """int64 microseconds (...) to e(τ) (..., d)."""

    def __init__(self, config: TimeConfig) -> None:
        super().__init__()
        self.config = config
        dim, fitted = config.encoding_dim, config.encoding == "fitted"
        # Dropout would make a run depend on how its batches are shared between processes.
        self.trend_dropout = 0.0 if fitted else 0.5
        self.trend_in = Dense(1, dim, bound=1e-5)
        self.trend_out = Dense(dim, dim)
        self.trend_norm = nn.LayerNorm(dim)
        self.bank = FittedBank(config) if fitted else PaperBank(config)
        self.periodic_norm = nn.LayerNorm(dim)
        self.gate_in = (Dense if "no_spectral_norm" in config.ablations else SpectralDense)(2 * dim, 4 * dim)
        self.gate_out = Dense(4 * dim, 2)

    def trend(self, times: Tensor, dropout: bool) -> Tensor:
        """u = 0.1·LayerNorm(W₂·GELU(Dropout(W₁·x))), where x is τ_norm, or days since 1970 in paper 002."""
        x = to_float64(times) / DAY_US if self.config.encoding == "paper002" else normalise(times, self.config)
        if self.config.encoding == "fitted":
            x = x.clamp(0, 1)
        hidden = self.trend_in(x[..., None].to(times.device, self.trend_norm.weight.dtype))
        hidden = nn.functional.dropout(hidden, self.trend_dropout, dropout)
        return 0.1 * self.trend_norm(self.trend_out(nn.functional.gelu(hidden)))

    def periodic(self, times: Tensor, drift_times: Tensor | None = None) -> Tensor:
        """v = LayerNorm(sin(τ·ω + φ))."""
        return self.periodic_norm(self.bank(times, times if drift_times is None else drift_times))

    def gate(self, trend: Tensor, periodic: Tensor) -> Tensor:
        """g = softmax(W_g²·GELU(W_g¹·stop_grad([u; v]))) (..., 2), with W_g¹ spectrally normalised."""
        both = torch.cat([trend, periodic], dim=-1)
        both = both if "no_detach" in self.config.ablations else both.detach()
        return self.gate_out(nn.functional.gelu(self.gate_in(both))).softmax(-1)

    def forward(self, times: Tensor, drift_times: Tensor | None = None) -> Tensor:
        """`drift_times` sets another clock for the trend and the drift; true cycles always follow `times`."""
        drift_times = times if drift_times is None else drift_times
        with torch.autocast(times.device.type, enabled=False):
            trend, periodic = self.trend(drift_times, self.training), self.periodic(times, drift_times)
            gate = self.gate(trend, periodic)
            return gate[..., :1] * trend + gate[..., 1:] * periodic

    @torch.no_grad()
    def periodic_weights(self, times: Tensor) -> Tensor:
        """g₁ at each time (n,): 1 is all oscillators, 0 is all trend."""
        return self.gate(self.trend(times, dropout=False), self.periodic(times))[:, 1]

    def periodic_share(self) -> float:
        """The gate's balance: the mean of g₁ over the training range."""
        return self.periodic_weights(spread_times(self.config, 256).to(self.trend_norm.weight.device)).mean().item()
