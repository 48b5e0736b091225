"""The time channel: every parameter that conversion adds, in one module."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init

from .configuration_timestamp import EMBEDDING_MODES, LEARNED_ROTATION_MODES, UNKNOWN_TIME, TimestampConfig
from .time_attention import ElapsedTimeGenerator
from .time_encoding import (
    Dense,
    KeepsFloat32,
    Ramps,
    TimeEncoding,
    count_slots,
    distinct_values,
    join_slots,
    reset_module,
)
from .time_rope import SirenAngles, fixed_offset, siren_offset


class TimestampPreTrainedModel(PreTrainedModel):
    """What the time channel and the models that hold one tell transformers about themselves."""

    config_class = TimestampConfig
    config: TimestampConfig
    # The backbone decides what it supports, and refuses the rest itself.
    _supports_sdpa = True
    _supports_flash_attn = True
    _supports_flex_attn = True
    _supports_attention_backend = True


class LogitBias(NamedTuple):
    """The lexicon's part of the logits, as the factors of features @ weightᵀ."""

    features: Tensor  # (batch, length, columns)
    weight: Tensor  # (tokens, columns)
    token_ids: Tensor  # (tokens,)
    product: Tensor | None = None

    def with_product(self) -> "LogitBias":
        """Multiplies out features of length 1, which then serve any number of tokens."""
        return self._replace(product=self.features @ self.weight.T)

    def add_to(self, logits: Tensor, logits_to_keep: int | Tensor | None = None) -> Tensor:
        """The logits with this bias. `logits_to_keep` is that of the call that gave them."""
        bias = self.product
        if bias is None:
            kept = logits_to_keep if isinstance(logits_to_keep, Tensor) else slice(-logits.shape[1], None)
            bias = self.features[:, kept] @ self.weight.T
        shape = (*logits.shape[:-1], -1)
        index, bias = self.token_ids.to(logits.device).expand(shape), bias.to(logits).expand(shape)
        if logits.requires_grad:  # FSDP hooks the head's own output, so that must stay as it is
            return logits.scatter_add(-1, index, bias)
        return logits.scatter_add_(-1, index, bias)

    def append_columns(self, hidden_states: Tensor, head_weight: Tensor) -> tuple[Tensor, Tensor]:
        """Hidden states and a head's weight whose product holds this bias, for a loss that builds no logits."""
        columns = head_weight.new_zeros(len(head_weight), self.weight.shape[1])
        columns = columns.index_copy(0, self.token_ids.to(head_weight.device), self.weight.to(head_weight))
        wide_states = torch.cat([hidden_states, self.features.to(hidden_states)], dim=-1)
        return wide_states, torch.cat([head_weight, columns], dim=-1)


class Lexicon(nn.Module):
    """A token's logit gains w₀ + Σⱼ wⱼ·(rⱼ(τ) − r̄ⱼ), where the ramp rⱼ climbs from 0 to 1 between two knots.

    That is a broken line through time. Its weights are steps, not heights, so what one year teaches carries on to the
    next. An unknown time gets w₀, the mean over the training events.
    """

    tokens: Tensor

    def __init__(self, config: TimestampConfig) -> None:
        super().__init__()
        self.num_first_spans = len(config.spans_us)
        self.ramps = Ramps(config.spans_us + config.added_spans_us)
        self.weight = nn.Parameter(torch.empty(config.lexicon_size, 1 + len(self.ramps.spans_us)))
        self.register_buffer("tokens", torch.empty(config.lexicon_size, dtype=torch.int64))

    def reset_parameters(self) -> None:
        init.zeros_(self.weight)
        init.copy_(self.tokens, torch.arange(len(self.tokens)))

    def forward(self, times: Tensor, known: Tensor, time_index: Tensor) -> LogitBias:
        """The bias of tokens whose distinct `times` (n,) are picked by `time_index` (batch, length)."""
        ramps = self.ramps(times).to(self.weight)
        middles = torch.arange(ramps.shape[1], device=ramps.device) + 0.5
        mean_ramps = (1 - middles / self.num_first_spans).clamp(min=0)
        features = nn.functional.pad((ramps - mean_ramps) * known[:, None], (1, 0), value=1.0)
        # The clone outlives the forward pass, after which FSDP and offloading take the parameter away.
        return LogitBias(features=features[time_index], weight=self.weight.clone(), token_ids=self.tokens.long())


class TimeChannelOutput(NamedTuple):
    """What the channel makes of a batch's times and sources. Each part is None in a model that lacks it.

    Attributes:
        input_shift: Added to the token embeddings (batch, length, embedding size).
        output_shift: Added to the last hidden states (batch, length, output size).
        logit_bias: The lexicon's part of the logits.
        angles: f(T)·ω (batch, length, pairs), or the fixed schedule's int64 clock (batch, length, 1).
        lambda_minus_one: λ − 1, with learned angles.
        elapsed_angles: A generator's angles (batch, length, pairs).
        key_bias: Added to each key's attention logit (batch, key heads, cached + length).
    """

    input_shift: Tensor | None = None
    output_shift: Tensor | None = None
    logit_bias: LogitBias | None = None
    angles: Tensor | None = None
    lambda_minus_one: Tensor | None = None
    elapsed_angles: Tensor | None = None
    key_bias: Tensor | None = None

    def rope_offset(self, positions: Tensor, theta: Tensor) -> Tensor:
        """Θ − p·θ (batch, length, pairs), in a layer whose own frequencies are θ."""
        offsets = []
        if self.elapsed_angles is not None:
            offsets.append(self.elapsed_angles[..., : len(theta)].to(theta.device))
        if self.angles is not None and self.lambda_minus_one is not None:
            offsets.append(siren_offset(self.angles.to(theta), self.lambda_minus_one.to(theta), positions, theta))
        elif self.angles is not None:
            offsets.append(fixed_offset(self.angles.to(theta.device), theta))
        return offsets[0] if len(offsets) == 1 else offsets[0] + offsets[1]


def _gather(rows: Tensor, index: Tensor) -> Tensor:
    """rows[index], with a gradient that is summed in a fixed order, so that runs repeat exactly."""
    return nn.functional.embedding(index, rows)


class TimeChannel(KeepsFloat32, TimestampPreTrainedModel):
    """Times and sources in; shifts of the hidden states, the RoPE angles and the logits out.

    It is a `PreTrainedModel` so that its own initialiser, not the backbone's, sets its starting values. It builds only
    the parts that the mode uses, since DDP refuses unused parameters.
    """

    def __init__(self, config: TimestampConfig) -> None:
        super().__init__(config)
        has_embedding = config.mode in EMBEDDING_MODES
        has_angles = config.mode in LEARNED_ROTATION_MODES
        num_slots = count_slots(has_time=has_embedding, has_source=config.num_sources > 0, config=config)
        shift_size = config.embedding_size + config.output_size
        self.encoding = TimeEncoding(config) if has_embedding else None
        self.source_table = nn.Embedding(config.num_sources, config.encoding_dim) if config.num_sources else None
        self.projection = Dense(num_slots * config.encoding_dim, shift_size, bound=0.0) if num_slots else None
        self.lexicon = Lexicon(config) if config.lexicon_size else None
        self.angles = SirenAngles(config) if has_angles else None
        self.generator = ElapsedTimeGenerator(config) if config.generator else None

        # Times that later training added act through their own weights, which are idle on the first range.
        num_added = len(config.added_spans_us)
        self.added_ramps = Ramps(config.added_spans_us) if num_added else None
        self.added_shift = None
        self.added_angles = None
        if num_added and has_embedding:
            self.added_shift = Dense(num_added, shift_size, bound=0.0, bias=False)
        if num_added and has_angles:
            self.added_angles = Dense(num_added, config.rope_pairs, bound=0.0, bias=False)
        nn.Module.float(self)  # a half-precision backbone is built under a half-precision default dtype
        TimestampPreTrainedModel.post_init(self)

    def _init_weights(self, module: nn.Module) -> None:
        reset_module(module)

    def forward(
        self, timestamps: Tensor, source_ids: Tensor, starts: Tensor, elapsed: Tensor | None = None
    ) -> TimeChannelOutput:
        """Encodes each distinct event once, and gathers.

        Args:
            timestamps, source_ids: int64 (batch, length).
            starts: True at the first token of each example (batch, length).
            elapsed: For a generator, `elapsed_us` of the cached tokens and these.
        """
        elapsed_angles = key_bias = None
        if self.generator is not None:
            elapsed_angles, key_bias = self.generator(elapsed, length=timestamps.shape[1])
        if self.projection is None and self.config.mode == "ordinal":
            return TimeChannelOutput(elapsed_angles=elapsed_angles, key_bias=key_bias)

        times, time_index = distinct_values(timestamps)
        known = times != UNKNOWN_TIME
        times = torch.where(known, times, self.config.origin_us)
        with torch.autocast(times.device.type, enabled=False):
            added_ramps = None if self.added_ramps is None else self.added_ramps(times).float().to(times.device)
            input_shift, output_shift = self._shifts(times, known, added_ramps, time_index, source_ids)
            logit_bias = None if self.lexicon is None else self.lexicon(times, known, time_index)
            angles, lambda_minus_one = self._angles(times, known, added_ramps)
        if angles is not None:
            # Attention sees only differences of angles, so one date on every token would cancel. Each example's first
            # token stays undated, and the others read the date against it.
            angles = _gather(angles, time_index) * ~starts[..., None]
        return TimeChannelOutput(
            input_shift=input_shift,
            output_shift=output_shift,
            logit_bias=logit_bias,
            angles=angles,
            lambda_minus_one=lambda_minus_one,
            elapsed_angles=elapsed_angles,
            key_bias=key_bias,
        )

    def _angles(self, times: Tensor, known: Tensor, added_ramps: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """The `angles` of each distinct time, and `lambda_minus_one`."""
        if self.config.mode == "fixed_rotation":
            return (times - self.config.origin_us)[:, None], None
        if self.angles is None:
            return None, None
        angles, lambda_minus_one = self.angles(times, known)
        if self.added_angles is not None:
            angles = angles + self.added_angles(added_ramps)
        return angles, lambda_minus_one

    def _shifts(
        self, times: Tensor, known: Tensor, added_ramps: Tensor | None, time_index: Tensor, source_ids: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        """Each token's `input_shift` and `output_shift`, worked out once for each pair of a time and a source."""
        if self.projection is None:
            return None, None
        config = self.config
        # An unknown time is e = 0, which no date gives; the projection's bias is then its learned embedding.
        time = None if self.encoding is None else self.encoding(times) * known[:, None]
        if self.source_table is None:
            source, event_index = None, time_index
            time_of_event = torch.arange(len(times), device=times.device)
        else:
            events, event_index = distinct_values(source_ids * len(times) + time_index)
            source = self.source_table(events // len(times))
            time_of_event = events % len(times)
            time = None if time is None else _gather(time, time_of_event)

        shifts = self.projection(join_slots(time, source, config))
        if self.added_shift is not None:
            shifts = shifts + _gather(self.added_shift(added_ramps), time_of_event)
        input_shift, output_shift = shifts.split([config.embedding_size, config.output_size], dim=-1)
        input_shift = _gather(input_shift * config.embedding_scale, event_index)
        if not config.output_size:
            return input_shift, None
        return input_shift, _gather(output_shift * config.output_scale, event_index)

    def readings(self) -> dict[str, float]:
        """λ and the gate's share of oscillators, where the mode has them."""
        readings = {}
        if self.angles is not None:
            readings["lambda"] = 1 + self.angles.lambda_minus_one.item()
        if self.encoding is not None:
            readings["gate_periodic"] = self.encoding.periodic_share()
        return readings
