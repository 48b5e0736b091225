"""What the forecasting and trust transformers share."""

from dataclasses import field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .baselines import BASELINES, build_encoding
from .clock import UNKNOWN_TIME, check_timestamps, distinct
from .configuration_timestamp import ENCODINGS, TimeConfig
from .encoding import TimeEncoding
from .layers import Dense, reset_module
from .privacy import PrivateByDefault


class SeriesConfig(PrivateByDefault, TimeConfig):
    """A small transformer over dated numbers.

    Args:
        value_mean, value_scale: Those of the training values. The model takes and gives values in their own units.
        time_defaults: How the training table's times were read, which is how later ones are.
    """

    encodings: ClassVar[tuple[str, ...]] = (*ENCODINGS, *BASELINES)

    encoding_dim: int = 32
    hidden_size: int = 64
    num_hidden_layers: int = 2
    num_attention_heads: int = 4
    value_mean: float = 0.0
    value_scale: float = 1.0
    time_defaults: dict[str, Any] = field(default_factory=dict)


class Block(nn.Module):
    """Pre-norm attention and a feed-forward layer. With no `context`, the tokens attend to each other."""

    def __init__(self, config: SeriesConfig) -> None:
        super().__init__()
        width, self.heads = config.hidden_size, config.num_attention_heads
        self.norm = nn.LayerNorm(width)
        self.query, self.key_value, self.out = Dense(width, width), Dense(width, 2 * width), Dense(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), Dense(width, 2 * width), nn.GELU(), Dense(2 * width, width))

    def forward(self, tokens: Tensor, context: Tensor | None = None, present: Tensor | None = None) -> Tensor:
        """tokens (batch, n, width); context (batch, m, width); present (batch, m), False where a key is missing."""
        normed = self.norm(tokens)
        parts = self.query(normed), *self.key_value(normed if context is None else context).chunk(2, dim=-1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        mask = None if present is None else present[:, None, None]
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask)
        tokens = tokens + self.out(attended.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class SeriesModel(PrivateByDefault, PreTrainedModel):
    config: SeriesConfig
    main_input_name = "values"
    _keep_in_fp32_modules_strict = ["time_encoding"]

    def __init__(self, config: SeriesConfig) -> None:
        super().__init__(config)
        self.time_encoding = build_encoding(config)
        self.value_slot = Dense(1, config.encoding_dim)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))

    def _init_weights(self, module: nn.Module) -> None:
        reset_module(module)

    def encode(self, timestamps: Tensor, drift_times: Tensor | None = None) -> Tensor | None:
        """e(τ) (..., d), or None for a model without time. An encoding with no true cycles reads only `drift_times`."""
        check_timestamps(timestamps)
        if self.time_encoding is None:
            return None
        if (timestamps == UNKNOWN_TIME).any():
            raise ValueError("A series model needs a time for every value.")
        if drift_times is not None and self.config.encoding == "fitted":
            return self.time_encoding(timestamps, drift_times).to(self.dtype_of_tokens)
        times, index = distinct(timestamps if drift_times is None else drift_times)
        return nn.functional.embedding(index, self.time_encoding(times).to(self.dtype_of_tokens))

    def periodic_share(self) -> float | None:
        """The gate's balance, if the encoding has a gate."""
        return self.time_encoding.periodic_share() if isinstance(self.time_encoding, TimeEncoding) else None

    def embed_values(self, values: Tensor, centre: Tensor | float) -> Tensor:
        """Values are centred in their own dtype, so large ones keep their small differences."""
        return self.value_slot(((values - centre) / self.config.value_scale)[..., None].to(self.dtype_of_tokens))

    @property
    def dtype_of_tokens(self) -> torch.dtype:
        return self.value_slot.weight.dtype

    def squared_error(self, prediction: Tensor, labels: Tensor | None) -> Tensor | None:
        return None if labels is None else ((prediction - labels) / self.config.value_scale).square().mean().float()
