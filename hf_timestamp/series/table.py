"""A user's table of dated numbers, as tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from ..modeling.clock import UNKNOWN_TIME
from ..modeling.times import TimeError, TimeFormat, read_time_column


def _read_column(times: Any, name: str, time_format: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
    column = pd.Series(times if pd.api.types.is_list_like(times) else [times])
    chunks = [pa.array(column) if column.dtype.kind == "M" else column]
    try:
        parsed, settled = read_time_column(chunks, TimeFormat(**time_format))
    except TimeError as error:
        raise ValueError(f"{name}, row {error.row + 1}: {error}") from None
    for row in np.flatnonzero(parsed == UNKNOWN_TIME)[:1]:
        raise ValueError(f"{name}, row {row + 1} has no time, and a series needs one in every row.")
    return parsed, settled


def read_times(times: Any, name: str, time_format: dict[str, Any], time_defaults: dict[str, Any]) -> Tensor:
    """int64 microseconds (n,) from one time or a column of them. `time_defaults` are the model's or the corpus's."""
    return torch.from_numpy(_read_column(times, name, {"time_defaults": time_defaults} | time_format)[0])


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
        values.append(pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan))
        for row in np.flatnonzero(~np.isfinite(values[-1]) & (cells.notna() & (cells != "")).to_numpy(bool))[:1]:
            raise ValueError(f"Column {name!r}, row {row + 1}: {cells.iloc[row]!r} is not a finite number.")
    times, settled = _read_column(_column(table, time), f"Column {time!r}", time_format)
    return torch.from_numpy(times), torch.from_numpy(np.stack(values, axis=1)), settled
