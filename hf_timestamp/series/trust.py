"""Fitting and using the trust model."""

import logging
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ..data.time_arguments import read_times
from ..modeling.configuration_timestamp import SECOND_US
from ..modeling.modeling_series import TrustConfig, TrustTransformer
from .fitting import LEARNING_RATE, fitted_settings, read_table, split_settings, train_series_model

logger = logging.getLogger(__name__)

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
    weights = torch.cat([output.weights[:, 0] for output in outputs])
    predictions = torch.cat([output.prediction[:, 0] for output in outputs])
    return weights.cpu(), predictions.cpu()


def combine_sources(model: TrustTransformer, table: pd.DataFrame, time: str, **time_format: Any) -> pd.Series:
    """Each row's estimate: its sources' values, weighted by the trust in each at that time. NaN if it has none.

    Args:
        model: From `fit_trust`.
        table: A row for each time, with a column for each of the model's sources.
        time: The name of its column of times.
        time_format: The fields of `TimeFormat`. By default, times are read as the training table's were.
    """
    time_format = {"time_defaults": model.config.time_defaults} | time_format
    times, values, _ = read_table(table, time, model.config.sources, time_format)
    _, predictions = _each_row_alone(model, values, times)
    return pd.Series(predictions.numpy(), table.index, name="estimate")


def source_weights(model: TrustTransformer, at: Any, **time_format: Any) -> pd.DataFrame:
    """Each source's weight at each of some times, when all sources speak and say the same. A row sums to 1.

    Args:
        model: From `fit_trust`.
        at: One time, or several.
        time_format: The fields of `TimeFormat`. By default, times are read as the training table's were.
    """
    times = torch.from_numpy(read_times(at, "`at`", time_format, model.config.time_defaults))
    values = torch.full((len(times), len(model.config.sources)), model.config.value_mean)
    index = pd.to_datetime(times.numpy(), unit="us", utc=True)
    weights, _ = _each_row_alone(model, values, times)
    return pd.DataFrame(weights.numpy(), index, model.config.sources)


def fit_trust(
    table: pd.DataFrame,
    time: str,
    truth: str,
    sources: Sequence[str],
    *,
    cycles: Sequence[Any] | None = None,
    steps: int = 2500,
    batch_size: int = 16,
    learning_rate: float = LEARNING_RATE,
    seed: int = 0,
    **settings: Any,
) -> TrustTransformer:
    """Learns which source to believe when, from rows whose outcome is known.

    Args:
        table: A row for each time.
        time, truth: Column names.
        sources: One column for each source, with what it said; empty where it said nothing.
        cycles: Periods to use in place of the search.
        steps, batch_size, learning_rate: Those of training.
        seed: Of the starting weights and the batches.
        settings: Fields of `TrustConfig`, such as `encoding` and `use_sources`; and of `TimeFormat`.
    """
    if isinstance(sources, str) or len(set(sources)) < 2 or truth in sources:
        raise ValueError(f"`sources` must list at least two columns, and {truth!r}, the truth, cannot be one of them.")
    settings, time_format = split_settings(TrustConfig, settings)
    times, cells, settings["time_defaults"] = read_table(table, time, [truth, *sources], time_format)
    usable = ~cells[:, 0].isnan() & ~cells[:, 1:].isnan().all(dim=1)
    if not usable.all():
        lacking = int((~usable).sum())
        logger.warning(f"{lacking:,} of {len(times):,} rows lack {truth!r} or every source, and were left out.")
    times, order = times[usable].sort(stable=True)
    cells = cells[usable][order]
    labels, values = cells[:, 0].contiguous(), cells[:, 1:].contiguous()
    # A source's reliability over time shows in the rank of its error, whatever the units, outliers or shared drift.
    errors = pd.DataFrame((values - labels[:, None]).abs().numpy()).rank(pct=True)
    signals = torch.tensor(errors.fillna(errors.mean()).fillna(0).to_numpy())
    config = TrustConfig(sources=list(sources), **fitted_settings(times, labels, signals, cycles, settings))
    if "drift_turns" not in settings:
        # Drift holds still in the future. Fast enough to stand in for a cycle, it would stop that cycle there too.
        turns = [config.range_us / SECOND_US / period / 8 for period in config.cycles_seconds]
        config.drift_turns = min([config.drift_turns, *turns])

    def draw_batch(generator: torch.Generator) -> dict[str, Tensor]:
        rows = span_rows(times, batch_size, generator)
        return {"values": values[rows], "timestamps": times[rows], "labels": labels[rows]}

    return train_series_model(TrustTransformer, config, draw_batch, steps=steps, learning_rate=learning_rate, seed=seed)
