"""The trust transformer of paper 000: a time asks which source to read out."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from .layers import Dense
from .series_base import SeriesConfig, SeriesModel
from .sources import triplet


class TrustConfig(SeriesConfig):
    """The sources of a trust model.

    Args:
        sources: Their names, in the order of the last dimension of `values`.
        use_sources: False removes the source slot and the product. `encoding="none"` does that for time.
    """

    model_type = "hf_timestamp_trust"

    sources: list[str] = field(default_factory=list)
    use_sources: bool = True
    num_hidden_layers: int = 1


@dataclass
class TrustOutput(ModelOutput):
    loss: Tensor | None = None
    prediction: Tensor | None = None
    weights: Tensor | None = None


class TrustTransformer(SeriesModel):
    """Each token has four slots: the value, e(τ), the source's embedding, and their product.

    The prediction is the attention-weighted mean of the sources' own values, so the weights are the whole account.
    """

    config_class = TrustConfig
    config: TrustConfig

    def __init__(self, config: TrustConfig) -> None:
        super().__init__(config)
        dim, width = config.encoding_dim, config.hidden_size
        self.source_table = nn.Embedding(len(config.sources), dim) if config.use_sources else None
        self.product = "no_product" not in config.ablations
        slots = (1, 2, 3 + self.product)[(self.time_encoding is not None) + config.use_sources]
        self.mix = Dense(slots * dim, width)
        self.query, self.key = Dense(dim, width), Dense(width, width, bias=False)
        self.post_init()

    def forward(self, values: Tensor, timestamps: Tensor, labels: Tensor | None = None) -> TrustOutput:
        """Gives `weights` (batch, times, sources) and `prediction` (batch, times).

        Args:
            values: What each source says at each time (batch, times, sources); NaN where it says nothing.
            timestamps: int64 microseconds (batch, times).
            labels: The true values (batch, times).
        """
        # Those who spoke come first, and the tokens end with the busiest time's, so a sparse table costs little.
        shape, (silent, speakers) = values.shape, values.isnan().sort(dim=-1, stable=True)
        speakers = speakers[..., : max(int((~silent).sum(-1).max()), 1)]
        values = values.gather(-1, speakers)
        present, values = ~values.isnan(), values.nan_to_num(self.config.value_mean)
        slots, time = self.embed_values(values, self.config.value_mean), self.encode(timestamps)
        if time is not None or self.source_table is not None:
            times = None if time is None else time[:, :, None].expand_as(slots)
            sources = None if self.source_table is None else self.source_table(speakers)
            slots = torch.cat([slots, triplet(times, sources, self.product)], dim=-1)
        tokens = self.mix(slots).flatten(1, 2)
        for block in self.blocks:
            tokens = block(tokens, present=present.flatten(1))
        # Without time the query is a constant, so no time can leak in through it.
        query = self.query(torch.zeros_like(slots[:, :, 0, : self.config.encoding_dim]) if time is None else time)
        scores = (self.key(tokens).unflatten(1, values.shape[1:]) * query[:, :, None]).sum(-1) / query.shape[-1] ** 0.5
        weights = scores.masked_fill(~present, -torch.inf).to(values.dtype).softmax(-1)
        prediction = (weights * values).sum(-1)
        weights = weights.new_zeros(shape).scatter(-1, speakers, weights)
        return TrustOutput(loss=self.squared_error(prediction, labels), prediction=prediction, weights=weights)


TrustConfig.register_for_auto_class()
TrustTransformer.register_for_auto_class("AutoModel")
