"""Contexts for the forecasting transformer, and its predictions."""

import logging
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ..modeling.modeling_forecast import ForecastConfig, ForecastTransformer
from .table import read_table, read_times

logger = logging.getLogger(__name__)

PREDICT_ROWS = 2048


def read_series(
    table: pd.DataFrame, time: str, value: str, time_format: dict[str, Any]
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The times and values (n,) of the rows that have a value, in order of time, and how the times were read."""
    times, values, settled = read_table(table, time, [value], time_format)
    present = ~values[:, 0].isnan()
    if not present.all():
        logger.warning(f"{int((~present).sum()):,} of {len(times):,} rows have no {value!r}, and were left out.")
    times, order = times[present].sort(stable=True)
    return times, values[present, 0][order], settled


def context_rows(latest: Tensor, config: ForecastConfig, generator: torch.Generator) -> Tensor:
    """The rows (n, points) of contexts that end at the rows `latest` (n,)."""
    if config.sampling == "ordered":
        return (latest[:, None] - torch.arange(config.context_points)).clamp(min=0)
    fractions = torch.rand(len(latest), config.context_points - 1, generator=generator, dtype=torch.float64)
    return torch.cat([latest[:, None], (fractions * latest[:, None]).long()], dim=1)


def forecast_batch(
    times: Tensor, values: Tensor, targets: Tensor, config: ForecastConfig, generator: torch.Generator
) -> dict[str, Tensor]:
    """The model's inputs for the target rows, each with a context that ends 1 to `horizon` rows before its time."""
    earlier = torch.searchsorted(times, times[targets])  # rows at the target's own time are not its past
    latest = (earlier - torch.randint(1, config.horizon + 1, targets.shape, generator=generator)).clamp(min=0)
    rows = context_rows(latest, config, generator)
    inputs = {"values": values[rows], "timestamps": times[rows], "target_timestamps": times[targets]}
    return inputs | {"labels": values[targets]}


@torch.no_grad()
def forecast(
    model: ForecastTransformer, history: pd.DataFrame, time: str, value: str, at: Any, **time_format: Any
) -> pd.Series:
    """The predicted value at each of the times `at`, from the rows of `history` that come before it."""
    time_format = {"time_defaults": model.config.time_defaults} | time_format
    times, values, settled = read_series(history, time, value, time_format)
    targets = read_times(at, "`at`", time_format, settled)
    latest = torch.searchsorted(times, targets) - 1
    if (latest < 0).any():
        raise ValueError(f"`at`, row {int(latest.argmin()) + 1}: the history has no value before this time.")
    rows = context_rows(latest, model.config, torch.Generator().manual_seed(0))
    parts = [
        model(*(tensor.to(model.device) for tensor in (values[part], times[part], when))).prediction.cpu()
        for part, when in zip(rows.split(PREDICT_ROWS), targets.split(PREDICT_ROWS), strict=True)
    ]
    return pd.Series(torch.cat(parts).numpy(), pd.to_datetime(targets.numpy(), unit="us", utc=True), name=value)
