"""The time channel: every parameter that conversion adds, in one module."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .angles import FixedAngles, SirenAngles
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
    """What the channel makes of a batch."""

    shift: Tensor | None  # of the first and last hidden states (batch, length, embedding size + output size)
    offsets: list[Tensor]  # Θ − p·θ (batch, length, pairs) for each kind of layer
    usage: Usage | None
    bias: Tensor | None  # of each key's attention logit (batch, key heads, cached + length)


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
        self.angles: SirenAngles | FixedAngles | None = None
        if config.mode in LEARNED_ROTATION_MODES:
            self.angles = SirenAngles(config)
        elif config.mode == "fixed_rotation":
            self.angles = FixedAngles(config)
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

    def forward(
        self,
        timestamps: Tensor,
        source_ids: Tensor,
        positions: Tensor,
        starts: Tensor,
        thetas: list[Tensor],
        elapsed: Tensor | None = None,
    ) -> Timing:
        """Encodes each distinct event once, and gathers.

        Args:
            timestamps, source_ids, positions: int64 (batch, length).
            starts: True at the first token of each example (batch, length).
            thetas: The backbone's frequencies, for each kind of layer.
            elapsed: For a generator, `elapsed_us` of the cached tokens and these.
        """
        times, time_index = distinct(timestamps)
        known = times != UNKNOWN_TIME
        times = torch.where(known, times, self.config.origin_us)
        with torch.autocast(times.device.type, enabled=False):
            added = None if self.added_ramps is None else self.added_ramps(times).float().to(times.device)
            shift = self._shift(times, known, added, time_index, source_ids)
            usage = None if self.lexicon is None else self.lexicon(times, known, time_index)

            def of_dates(temporal: Tensor) -> list[Tensor]:
                assert self.angles is not None
                if self.added_angles is not None:
                    temporal = temporal + self.added_angles(added)
                # Attention sees only differences of angles, so one date on every token would cancel. Each example's
                # first token stays undated, and the others read the date against it.
                temporal = nn.functional.embedding(time_index, temporal) * ~starts[..., None]
                return [self.angles.offset(temporal, positions, theta) for theta in thetas]

            offsets: list[Any] = [0] * len(thetas) if self.angles is None else self.angles(times, known, of_dates)
            turns, bias = (None, None) if self.generator is None else self.generator(elapsed, timestamps.shape[1])
            if turns is not None:
                offsets = [offset + turns[..., : len(theta)] for offset, theta in zip(offsets, thetas, strict=True)]
            return Timing(shift, offsets, usage, bias)

    def _shift(
        self, times: Tensor, known: Tensor, added: Tensor | None, index: Tensor, source_ids: Tensor
    ) -> Tensor | None:
        if self.projection is None:
            return None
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
        shifts = torch.cat([before * self.config.embedding_scale, after * self.config.output_scale], dim=-1)
        # embedding() rather than indexing: its gradient is summed in a fixed order, so runs repeat exactly.
        return nn.functional.embedding(index, shifts)

    def readings(self) -> dict[str, float]:
        """λ and the gate's share of oscillators, where the mode has them."""
        readings = {}
        if isinstance(self.angles, SirenAngles):
            readings["lambda"] = 1 + self.angles.lambda_minus_one.item()
        if self.encoding is not None:
            readings["gate_periodic"] = self.encoding.periodic_share()
        return readings
