"""What the forecaster and the trust model share: reading a table of dated numbers, and the training loop."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import trange

from ..conversion.corpus_statistics import fit_range, search_cycles
from ..data.time_arguments import parse_cycles, read_required_times
from ..modeling.modeling_series import SeriesConfig, SeriesModel

WARMUP_SHARE = 0.05
LEARNING_RATE = 3e-3


def _column(table: pd.DataFrame, name: str) -> pd.Series:
    if name in table.columns:
        return table[name]
    if name in table.index.names:
        return table.index.get_level_values(name).to_series()
    raise ValueError(f"The table has no column {name!r}; it has {', '.join(map(repr, table.columns))}.")


def read_table(
    table: pd.DataFrame, time: str, columns: Sequence[str], time_format: dict[str, Any]
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The times (n,), the float64 values (n, columns) with NaN for an empty cell, and how the times were read."""
    if not len(table):
        raise ValueError("The table has no rows.")
    values = []
    for name in columns:
        cells = _column(table, name)
        numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
        is_wrong = ~np.isfinite(numbers) & (cells.notna() & (cells != "")).to_numpy(bool)
        if is_wrong.any():
            row = is_wrong.argmax()
            raise ValueError(f"Column {name!r}, row {row + 1}: {cells.iloc[row]!r} is not a finite number.")
        values.append(numbers)
    times, time_defaults = read_required_times(_column(table, time), f"Column {time!r}", time_format)
    return torch.from_numpy(times), torch.from_numpy(np.stack(values, axis=1)), time_defaults


def split_settings(config_class: type[SeriesConfig], settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that are fields of the config, and the rest, which must be time options."""
    config_fields = {name: value for name, value in settings.items() if name in config_class.__dataclass_fields__}
    return config_fields, {name: value for name, value in settings.items() if name not in config_fields}


def fitted_settings(times: Tensor, values: Tensor, signals: Tensor, cycles: Any, settings: dict[str, Any]) -> dict:
    """A config's fields: the range, the cycles and the values' units, under the caller's own `settings`.

    The period search reads the `signals` at the `times`, unless `cycles` are given.
    """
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


def train_series_model(
    model_class: type[SeriesModel],
    config: SeriesConfig,
    draw_batch: Callable[[torch.Generator], dict[str, Tensor]],
    *,
    steps: int,
    learning_rate: float,
    seed: int,
) -> Any:
    """Builds a model and trains it in a plain loop, since the Trainer's bookkeeping would be much of a short step."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = model_class(config).train()
        generator = torch.Generator().manual_seed(seed)
        optimizer = torch.optim.Adam(model.parameters(), lr=learning_rate, betas=(0.9, 0.99), fused=True)
        for step in trange(steps, desc="Fitting", leave=False, disable=None):
            warm_up = min((step + 1) / (WARMUP_SHARE * steps), 1)
            optimizer.param_groups[0]["lr"] = learning_rate * warm_up * (1 - step / steps)
            loss = model(**draw_batch(generator)).loss
            if not loss.isfinite():
                raise FloatingPointError(f"The loss is not finite at step {step + 1}. Lower the learning_rate.")
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return model.eval()
