"""Fitting and using the forecaster."""

import logging
from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from accelerate.utils import send_to_device
from torch import Tensor

from ..data.time_arguments import read_times
from ..modeling.configuration_timestamp import require_choice
from ..modeling.modeling_series import ForecastConfig, ForecastTransformer
from .fitting import LEARNING_RATE, fitted_settings, read_table, split_settings, train_series_model

logger = logging.getLogger(__name__)

PREDICT_ROWS = 2048


def read_series(
    table: pd.DataFrame, time: str, value: str, time_format: dict[str, Any]
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The times and values (n,) of the rows that have a value, in order of time, and how the times were read."""
    times, values, time_defaults = read_table(table, time, [value], time_format)
    present = ~values[:, 0].isnan()
    if not present.all():
        logger.warning(f"{int((~present).sum()):,} of {len(times):,} rows have no {value!r}, and were left out.")
    times, order = times[present].sort(stable=True)
    return times, values[present, 0][order], time_defaults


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
    """The predicted value at each of the times `at`, from the rows of `history` that come before it.

    Args:
        model: From `fit_forecaster`.
        history: Dated values, in any order.
        time, value: Column names.
        at: One time, or several.
        time_format: The fields of `TimeFormat`. By default, times are read as the training table's were.
    """
    time_format = {"time_defaults": model.config.time_defaults} | time_format
    times, values, time_defaults = read_series(history, time, value, time_format)
    targets = torch.from_numpy(read_times(at, "`at`", time_format, time_defaults))
    latest = torch.searchsorted(times, targets) - 1
    if (latest < 0).any():
        raise ValueError(f"`at`, row {int(latest.argmin()) + 1}: the history has no value before this time.")
    rows = context_rows(latest, model.config, torch.Generator().manual_seed(0))
    predictions = []
    for context, when in zip(rows.split(PREDICT_ROWS), targets.split(PREDICT_ROWS), strict=True):
        inputs = {"values": values[context], "timestamps": times[context], "target_timestamps": when}
        predictions.append(model(**send_to_device(inputs, model.device)).prediction.cpu())
    return pd.Series(torch.cat(predictions).numpy(), pd.to_datetime(targets.numpy(), unit="us", utc=True), name=value)


def fit_forecaster(
    table: pd.DataFrame,
    time: str,
    value: str,
    *,
    cycles: Sequence[Any] | None = None,
    steps: int = 400,
    batch_size: int = 32,
    learning_rate: float = LEARNING_RATE,
    seed: int = 0,
    **settings: Any,
) -> ForecastTransformer:
    """Trains a forecaster on every row of `table`.

    Args:
        table: Dated values, in any order.
        time, value: Column names.
        cycles: Periods to use in place of the search.
        steps, batch_size, learning_rate: Those of training.
        seed: Of the starting weights and the batches.
        settings: Fields of `ForecastConfig`, such as `horizon`, `sampling` and `encoding`; and of `TimeFormat`.
    """
    settings, time_format = split_settings(ForecastConfig, settings)
    times, values, settings["time_defaults"] = read_series(table, time, value, time_format)
    settings.setdefault("drift_turns", len(times) / 4)  # enough to tell the latest rows apart
    config = ForecastConfig(**fitted_settings(times, values, values, cycles, settings))
    require_choice("sampling", config.sampling, ("ordered", "random"))
    first = max(config.context_points, int((times == times[0]).sum()))
    if len(times) <= first or min(config.horizon, config.context_points) < 1:
        raise ValueError(
            f"The table has {len(times)} values. It needs more than context_points ({config.context_points}), and both "
            f"that and horizon ({config.horizon}) must be at least 1."
        )

    def draw_batch(generator: torch.Generator, size: int = batch_size) -> dict[str, Tensor]:
        targets = torch.randint(first, len(times), (size,), generator=generator)
        return forecast_batch(times, values, targets, config, generator)

    # The unit is how far a target lies from its context, which under a trend is far less than the values' own spread.
    sample = draw_batch(torch.Generator().manual_seed(0), 4096)
    config.value_scale = (sample["labels"] - sample["values"].mean(dim=1)).square().mean().sqrt().item() or 1.0
    return train_series_model(
        ForecastTransformer, config, draw_batch, steps=steps, learning_rate=learning_rate, seed=seed
    )
