"""The forecasting transformer of papers 000 and 002: a future time asks a context of dated values for its value."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from .layers import Dense
from .series_base import Block, SeriesConfig, SeriesModel


class ForecastConfig(SeriesConfig):
    """The shape of a forecaster's task.

    Args:
        context_points: The values in a context.
        sampling: "ordered" contexts hold the latest values; "random" ones hold the latest and random earlier ones.
        horizon: The most rows by which a training target lay ahead of its context.
        use_ages: Whether all but true cycles are measured back from the target. The papers use absolute times.
    """

    model_type = "hf_timestamp_forecast"

    context_points: int = 25
    sampling: str = "ordered"
    horizon: int = 1
    use_ages: bool = True


@dataclass
class ForecastOutput(ModelOutput):
    loss: Tensor | None = None
    prediction: Tensor | None = None


class ForecastTransformer(SeriesModel):
    config_class = ForecastConfig
    config: ForecastConfig

    def __init__(self, config: ForecastConfig) -> None:
        super().__init__(config)
        self.mix = Dense((1 if self.time_encoding is None else 2) * config.encoding_dim, config.hidden_size)
        self.context_norm = nn.LayerNorm(config.hidden_size)
        self.ask = Block(config)
        self.head = Dense(config.hidden_size, 1)
        self.post_init()

    def forward(
        self, values: Tensor, timestamps: Tensor, target_timestamps: Tensor, labels: Tensor | None = None
    ) -> ForecastOutput:
        """Predicts the value at each target time, from a context in any order.

        Args:
            values, timestamps: The context (batch, points); times are int64 microseconds.
            target_timestamps, labels: (batch,).
        """
        # Measured from the context's mean, a trend never leads the values outside what training saw.
        centre = values.mean(dim=1, keepdim=True)
        slots = nn.functional.pad(self.embed_values(values, centre), (0, 0, 0, 1))  # zeros for the target's value
        times = torch.cat([timestamps, target_timestamps[:, None]], dim=1)
        # On a clock that always shows the range's end at the target, the future looks like training.
        aged = times - times[:, -1:] + self.config.origin_us + self.config.range_us
        time = self.encode(times, aged if self.config.use_ages else None)
        tokens = self.mix(slots if time is None else torch.cat([slots, time], dim=-1))
        context, query = tokens[:, :-1], tokens[:, -1:]
        for block in self.blocks:
            context = block(context)
        change = self.head(self.ask(query, self.context_norm(context)))[:, 0, 0]
        prediction = centre[:, 0] + self.config.value_scale * change.to(values.dtype)
        return ForecastOutput(loss=self.squared_error(prediction, labels), prediction=prediction)


ForecastConfig.register_for_auto_class()
ForecastTransformer.register_for_auto_class("AutoModel")
