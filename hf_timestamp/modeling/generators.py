"""Paper 004's encodings of elapsed time, R(τ) = exp(τM), with learned rates that start at zero."""

import torch
from torch import Tensor, nn
from transformers import initialization as init

from .clock import SECOND_US, UNKNOWN_TIME, reduce_phase, to_float64
from .configuration_timestamp import BIAS_GENERATORS, TURNING_GENERATORS, TimestampConfig

RATE_GAIN = 10.0
# Across a gap that costs this many nats no attention is left, so a longer gap may count for no more.
MAX_GAP_BIAS = 200.0


def elapsed_us(times: Tensor, starts: Tensor, unordered: bool) -> Tensor:
    """The time since each example's first known time, int64 (batch, length).

    No time passes before an undated event. Where events have no order, it gets that first time.
    """
    columns, known = torch.arange(times.shape[1], device=times.device), times != UNKNOWN_TIME
    start, latest = (columns * starts).cummax(-1).values, torch.where(known, columns, -1).cummax(-1).values
    opens = known & (nn.functional.pad(latest, (1, -1), value=-1) < start)
    first = (columns * opens).cummax(-1).values
    since = times.gather(-1, latest.clamp(min=0)) - times.gather(-1, first)
    return since * (known if unordered else latest >= start)


class Generator(nn.Module):
    """M has the block [[0, −ω], [ω, 0]] for each RoPE pair, and −a or [[0, −a], [0, 0]] for each key head."""

    def __init__(self, config: TimestampConfig) -> None:
        super().__init__()
        self.config, text = config, config.get_text_config()
        self.turn = self.slope = None
        if config.generator in TURNING_GENERATORS:
            self.turn = nn.Parameter(torch.empty(config.rope_pairs))
        if config.generator in BIAS_GENERATORS:
            self.slope = nn.Parameter(torch.empty(getattr(text, "num_key_value_heads", 0) or text.num_attention_heads))

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            init.zeros_(parameter)

    def rates(self, weights: Tensor) -> Tensor:
        """Per second, float64. Each weight has a time scale of its own, from the shortest to the longest."""
        weights, (shortest, longest) = to_float64(weights), self.config.generator_seconds
        steps = torch.linspace(0, 1, len(weights), dtype=weights.dtype, device=weights.device)
        return RATE_GAIN * weights / (shortest * (longest / shortest) ** steps)

    def slopes(self) -> Tensor:
        """a for each key head. Only `jordan` may favour the older key."""
        assert self.slope is not None
        rates = self.rates(self.slope)
        return rates if self.config.generator == "jordan" else torch.where(rates < 0, -rates, rates)  # abs is flat at 0

    def bias(self, elapsed: Tensor) -> Tensor:
        """a·t for each key, float64 (batch, heads, length). The query's own −a·t cancels in the softmax.

        It is summed gap by gap, each capped, so that a century between two events leaves room for a millisecond.
        """
        ordered, order = elapsed.sort(dim=-1, stable=True)
        gaps = to_float64(ordered.diff(dim=-1, prepend=ordered[:, :1])) / SECOND_US
        sums = (gaps[:, None] * self.slopes()[:, None]).clamp(-MAX_GAP_BIAS, MAX_GAP_BIAS).cumsum(-1)
        bias = sums.gather(-1, order.argsort(dim=-1)[:, None].expand_as(sums).to(sums.device))
        return bias - bias[..., -1:].detach()  # most exact around the newest token

    def forward(self, elapsed: Tensor, length: int) -> tuple[Tensor | None, Tensor | None]:
        """The angles ω·t of the last `length` tokens (batch, length, pairs), and the bias of all of them."""
        angles = None
        if self.turn is not None:
            seconds = to_float64(elapsed[:, -length:, None]) / SECOND_US
            angles = reduce_phase(seconds * self.rates(self.turn), self.turn)
        return angles, None if self.slope is None else self.bias(elapsed)
