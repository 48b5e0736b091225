"""Samples for the trust transformer, and its weights and predictions."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ..modeling.modeling_trust import TrustTransformer
from .table import read_table, read_times

TIMES_PER_SAMPLE = 8
PREDICT_TOKENS = 32_768


def span_rows(times: Tensor, samples: int, generator: torch.Generator) -> Tensor:
    """Rows (samples, 8) at evenly placed times in a span whose length is log-uniform, from one row to the range."""
    length, place = torch.rand(2, samples, 1, generator=generator, dtype=torch.float64)
    span = float(len(times)) ** -length
    fractions = place * (1 - span) + span * torch.linspace(0, 1, TIMES_PER_SAMPLE, dtype=torch.float64)
    # Fractions of the rows rather than of the range, so that the rows beside a gap are drawn no more than others.
    return (fractions * len(times)).long().clamp(max=len(times) - 1)


@torch.no_grad()
def _each_row_alone(model: TrustTransformer, values: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
    """Weights (n, sources) and predictions (n,). No row sees another, so none sees the future."""
    size = max(PREDICT_TOKENS // values.shape[1], 1)
    outputs = [
        model(part[:, None].to(model.device), when[:, None].to(model.device))
        for part, when in zip(values.split(size), times.split(size), strict=True)
    ]
    return torch.cat([o.weights[:, 0] for o in outputs]).cpu(), torch.cat([o.prediction[:, 0] for o in outputs]).cpu()


def combine_sources(model: TrustTransformer, table: pd.DataFrame, time: str, **time_format: Any) -> pd.Series:
    """Each row's estimate: its sources' values, weighted by the trust in each at that time. NaN if it has none."""
    time_format = {"time_defaults": model.config.time_defaults} | time_format
    times, values, _ = read_table(table, time, model.config.sources, time_format)
    return pd.Series(_each_row_alone(model, values, times)[1].numpy(), table.index, name="estimate")


def source_weights(model: TrustTransformer, at: Any, **time_format: Any) -> pd.DataFrame:
    """Each source's weight at each of the times `at`, when all sources speak and say the same. A row sums to 1."""
    times = read_times(at, "`at`", time_format, model.config.time_defaults)
    values = torch.full((len(times), len(model.config.sources)), model.config.value_mean)
    index = pd.to_datetime(times.numpy(), unit="us", utc=True)
    return pd.DataFrame(_each_row_alone(model, values, times)[0].numpy(), index, model.config.sources)
