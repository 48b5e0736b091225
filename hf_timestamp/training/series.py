"""Fits the forecasting and trust transformers to a table."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import trange

from ..modeling.clock import SECOND_US
from ..modeling.configuration_timestamp import require_choice
from ..modeling.modeling_forecast import ForecastConfig, ForecastTransformer
from ..modeling.modeling_trust import TrustConfig, TrustTransformer
from ..modeling.series_base import SeriesConfig
from ..series.forecast import forecast_batch, read_series
from ..series.table import read_table
from ..series.trust import span_rows
from .fitting import fit_range, parse_cycles, search_cycles

logger = logging.getLogger(__name__)

WARMUP = 0.05


def _fitted_settings(times: Tensor, values: Tensor, signals: Tensor, cycles: Any, settings: dict[str, Any]) -> dict:
    origin_us, range_us = fit_range(times.numpy())
    found = []
    if cycles is None and settings.get("encoding", "fitted") == "fitted":
        found = search_cycles(times.numpy(), signals.numpy(), settings.get("encoding_dim", SeriesConfig.encoding_dim))
    return {
        "origin_us": origin_us,
        "range_us": range_us,
        "cycles_seconds": found if cycles is None else parse_cycles(cycles),
        "found_cycles_seconds": found,
        "value_mean": values.mean().item(),
        "value_scale": values.std().item() or 1.0,
    } | settings


def _split_settings(kind: type[SeriesConfig], settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config's fields, and the rest, which must be time options."""
    config = {name: value for name, value in settings.items() if name in kind.__dataclass_fields__}
    return config, {name: value for name, value in settings.items() if name not in config}


def _train(
    build: Callable[[], Any], draw: Callable[[torch.Generator], dict], steps: int, rate: float, seed: int
) -> Any:
    """A plain loop: a step takes milliseconds, and the Trainer's bookkeeping would be a large part of it."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model, generator = build().train(), torch.Generator().manual_seed(seed)
        optimizer = torch.optim.Adam(model.parameters(), rate, betas=(0.9, 0.99), fused=True)
        for step in trange(steps, desc="Fitting", leave=False, disable=None):
            optimizer.param_groups[0]["lr"] = rate * min((step + 1) / (WARMUP * steps), 1) * (1 - step / steps)
            loss = model(**draw(generator)).loss
            if not loss.isfinite():
                raise FloatingPointError(f"The loss is not finite at step {step + 1}. Lower the learning_rate.")
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()


def fit_forecaster(
    table: pd.DataFrame,
    time: str,
    value: str,
    *,
    cycles: Sequence[Any] | None = None,
    steps: int = 400,
    batch_size: int = 32,
    learning_rate: float = 3e-3,
    seed: int = 0,
    **settings: Any,
) -> ForecastTransformer:
    """Trains a forecaster on every row of `table`.

    Args:
        time, value: Column names.
        cycles: Periods to use in place of the search.
        settings: Fields of `ForecastConfig`, such as `horizon`, `sampling` and `encoding`; and of `TimeFormat`.
    """
    settings, time_format = _split_settings(ForecastConfig, settings)
    times, values, settings["time_defaults"] = read_series(table, time, value, time_format)
    settings.setdefault("drift_turns", len(times) / 4)  # enough to tell the latest rows apart
    config = ForecastConfig(**_fitted_settings(times, values, values, cycles, settings))
    require_choice("sampling", config.sampling, ("ordered", "random"))
    first = max(config.context_points, int((times == times[0]).sum()))
    if len(times) <= first or min(config.horizon, config.context_points) < 1:
        raise ValueError(
            f"The table has {len(times)} values. It needs more than context_points ({config.context_points}), and both "
            f"that and horizon ({config.horizon}) must be at least 1."
        )

    def draw(generator: torch.Generator, size: int = batch_size) -> dict[str, Tensor]:
        targets = torch.randint(first, len(times), (size,), generator=generator)
        return forecast_batch(times, values, targets, config, generator)

    # The unit is how far a target lies from its context, which under a trend is far less than the values' own spread.
    sample = draw(torch.Generator().manual_seed(0), 4096)
    config.value_scale = (sample["labels"] - sample["values"].mean(dim=1)).square().mean().sqrt().item() or 1.0
    return _train(lambda: ForecastTransformer(config), draw, steps, learning_rate, seed)


def fit_trust(
    table: pd.DataFrame,
    time: str,
    truth: str,
    sources: Sequence[str],
    *,
    cycles: Sequence[Any] | None = None,
    steps: int = 2500,
    batch_size: int = 16,
    learning_rate: float = 3e-3,
    seed: int = 0,
    **settings: Any,
) -> TrustTransformer:
    """Learns which source to believe when, from rows whose outcome is known.

    Args:
        time, truth: Column names.
        sources: One column for each source, with what it said; empty where it said nothing.
        cycles: Periods to use in place of the search.
        settings: Fields of `TrustConfig`, such as `encoding` and `use_sources`; and of `TimeFormat`.
    """
    if isinstance(sources, str) or len(set(sources)) < 2 or truth in sources:
        raise ValueError(f"`sources` must list at least two columns, and {truth!r}, the truth, cannot be one of them.")
    settings, time_format = _split_settings(TrustConfig, settings)
    times, cells, settings["time_defaults"] = read_table(table, time, [truth, *sources], time_format)
    usable = ~cells[:, 0].isnan() & ~cells[:, 1:].isnan().all(dim=1)
    if not usable.all():
        lacking = int((~usable).sum())
        logger.warning(f"{lacking:,} of {len(times):,} rows lack {truth!r} or every source, and were left out.")
    times, order = times[usable].sort(stable=True)
    labels, values = cells[usable][order, 0], cells[usable][order, 1:]
    # A source's reliability over time shows in the rank of its error, whatever the units, outliers or shared drift.
    errors = pd.DataFrame((values - labels[:, None]).abs().numpy()).rank(pct=True)
    signals = torch.tensor(errors.fillna(errors.mean()).fillna(0).to_numpy())
    config = TrustConfig(sources=list(sources), **_fitted_settings(times, labels, signals, cycles, settings))
    if "drift_turns" not in settings:
        # Drift holds still in the future. Fast enough to stand in for a cycle, it would stop that cycle there too.
        turns = [config.range_us / SECOND_US / period / 8 for period in config.cycles_seconds]
        config.drift_turns = min([config.drift_turns, *turns])

    def draw(generator: torch.Generator) -> dict[str, Tensor]:
        rows = span_rows(times, batch_size, generator)
        return {"values": values[rows], "timestamps": times[rows], "labels": labels[rows]}

    return _train(lambda: TrustTransformer(config), draw, steps, learning_rate, seed)
