"""The time channel: every parameter that conversion adds, in one module."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .angles import SirenAngles, fixed_offset, siren_offset
from .clock import UNKNOWN_TIME, distinct
from .configuration_timestamp import EMBEDDING_MODES, LEARNED_ROTATION_MODES, TimestampConfig
from .encoding import TimeEncoding
from .generators import Generator
from .layers import Dense, KeepsFloat32, Ramps, reset_module
from .lexicon import Lexicon, Usage
from .sources import triplet


class TimestampPreTrainedModel(PreTrainedModel):
    config_class = TimestampConfig
    config: TimestampConfig
    # The backbone decides what it supports, and refuses the rest itself.
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True


class Timing(NamedTuple):
    """What the channel makes of a batch's times and sources. Each part is None in a model that lacks it."""

    before: Tensor | None  # the shift of the token embeddings (batch, length, embedding size)
    after: Tensor | None  # that of the last hidden states (batch, length, output size)
    usage: Usage | None
    dated: Tensor | None  # f(T)·ω (batch, length, pairs), or the fixed schedule's int64 clock (batch, length, 1)
    lambda_minus_one: Tensor | None
    turns: Tensor | None  # a generator's angles (batch, length, pairs)
    bias: Tensor | None  # of each key's attention logit (batch, key heads, cached + length)

    def offset(self, positions: Tensor, theta: Tensor) -> Tensor:
        """Θ − p·θ (batch, length, pairs), in a layer whose own frequencies are θ."""
        parts = [] if self.turns is None else [self.turns[..., : len(theta)].to(theta.device)]
        if self.dated is not None and self.lambda_minus_one is not None:
            parts.append(siren_offset(self.dated.to(theta), self.lambda_minus_one.to(theta), positions, theta))
        elif self.dated is not None:
            parts.append(fixed_offset(self.dated.to(theta.device), theta))
        return sum(parts[1:], parts[0])


class TimeChannel(KeepsFloat32, TimestampPreTrainedModel):
    """Times and sources in; shifts of the hidden states, the RoPE angles and the logits out.

    It is a `PreTrainedModel` so that its own initialiser, not the backbone's, sets its starting values. It builds only
    the parts that the mode uses, since DDP refuses unused parameters.
    """

    def __init__(self, config: TimestampConfig) -> None:
        super().__init__(config)
        self.encoding = TimeEncoding(config) if config.mode in EMBEDDING_MODES else None
        self.source_table = nn.Embedding(config.num_sources, config.encoding_dim) if config.num_sources else None
        self.product = "no_product" not in config.ablations
        slots = (0, 1, 2 + self.product)[(self.encoding is not None) + (self.source_table is not None)]
        width = config.embedding_size + config.output_size
        self.projection = Dense(slots * config.encoding_dim, width, bound=0.0) if slots else None
        self.lexicon = Lexicon(config) if config.lexicon_size else None
        self.angles = SirenAngles(config) if config.mode in LEARNED_ROTATION_MODES else None
        self.generator = Generator(config) if config.generator else None
        # Times that later training added act through their own weights, which are idle on the first range.
        added = len(config.added_spans_us)
        self.added_ramps = Ramps(config.added_spans_us) if added else None
        self.added_shift = Dense(added, width, 0.0, bias=False) if added and self.encoding else None
        turns = added and config.mode in LEARNED_ROTATION_MODES
        self.added_angles = Dense(added, config.rope_pairs, 0.0, bias=False) if turns else None
        nn.Module.float(self)  # a half-precision backbone is built under a half-precision default dtype
        TimestampPreTrainedModel.post_init(self)

    def _init_weights(self, module: nn.Module) -> None:
        reset_module(module)

    def forward(self, timestamps: Tensor, source_ids: Tensor, starts: Tensor, elapsed: Tensor | None = None) -> Timing:
        """Encodes each distinct event once, and gathers.

        Args:
            timestamps, source_ids: int64 (batch, length).
            starts: True at the first token of each example (batch, length).
            elapsed: For a generator, `elapsed_us` of the cached tokens and these.
        """
        turns, bias = (None, None) if self.generator is None else self.generator(elapsed, timestamps.shape[1])
        if self.projection is None and self.config.mode == "ordinal":
            return Timing(None, None, None, None, None, turns, bias)
        times, index = distinct(timestamps)
        known = times != UNKNOWN_TIME
        times = torch.where(known, times, self.config.origin_us)
        with torch.autocast(times.device.type, enabled=False):
            added = None if self.added_ramps is None else self.added_ramps(times).float().to(times.device)
            before, after = self._shifts(times, known, added, index, source_ids)
            usage = None if self.lexicon is None else self.lexicon(times, known, index)
            dated = lambda_minus_one = None
            if self.angles is not None:
                dated, lambda_minus_one = self.angles(times, known)
                dated = dated if self.added_angles is None else dated + self.added_angles(added)
            elif self.config.mode == "fixed_rotation":
                dated = (times - self.config.origin_us)[:, None]
        if dated is not None:
            # Attention sees only differences of angles, so one date on every token would cancel. Each example's first
            # token stays undated, and the others read the date against it.
            dated = nn.functional.embedding(index, dated) * ~starts[..., None]
        return Timing(before, after, usage, dated, lambda_minus_one, turns, bias)

    def _shifts(
        self, times: Tensor, known: Tensor, added: Tensor | None, index: Tensor, source_ids: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        if self.projection is None:
            return None, None
        # An unknown time is e = 0, which no date gives; the projection's bias is then its learned embedding.
        time = None if self.encoding is None else self.encoding(times) * known[:, None]
        source, time_of_event = None, torch.arange(len(times), device=times.device)
        if self.source_table is not None:
            events, index = distinct(source_ids * len(times) + index)
            source, time_of_event = self.source_table(events // len(times)), events % len(times)
            time = None if time is None else nn.functional.embedding(time_of_event, time)
        shifts = self.projection(triplet(time, source, self.product))
        if self.added_shift is not None:
            shifts = shifts + nn.functional.embedding(time_of_event, self.added_shift(added))
        before, after = shifts.split([self.config.embedding_size, self.config.output_size], dim=-1)
        before, after = before * self.config.embedding_scale, after * self.config.output_scale
        # embedding() rather than indexing: its gradient is summed in a fixed order, so runs repeat exactly.
        gather = nn.functional.embedding
        return gather(index, before), gather(index, after) if self.config.output_size else None

    def readings(self) -> dict[str, float]:
        """λ and the gate's share of oscillators, where the mode has them."""
        readings = {}
        if self.angles is not None:
            readings["lambda"] = 1 + self.angles.lambda_minus_one.item()
        if self.encoding is not None:
            readings["gate_periodic"] = self.encoding.periodic_share()
        return readings
