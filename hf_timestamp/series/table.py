"""A user's table of dated numbers, as tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from ..modeling.clock import UNKNOWN_TIME
from ..modeling.times import TimeError, TimeFormat, parse_times


def read_times(times: Any, name: str, time_format: dict[str, Any]) -> Tensor:
    """int64 microseconds (n,) from one time or a column of them."""
    column = pd.Series(times if pd.api.types.is_list_like(times) else [times])
    try:
        parsed = parse_times([pa.array(column) if column.dtype.kind == "M" else column], TimeFormat(**time_format))
    except TimeError as error:
        raise ValueError(f"{name}, row {error.row + 1}: {error}") from None
    for row in np.flatnonzero(parsed == UNKNOWN_TIME)[:1]:
        raise ValueError(f"{name}, row {row + 1} has no time, and a series needs one in every row.")
    return torch.from_numpy(parsed)


def _column(table: pd.DataFrame, name: str) -> pd.Series:
    if name in table.columns:
        return table[name]
    if name in table.index.names:
        return table.index.get_level_values(name).to_series()
    raise ValueError(f"The table has no column {name!r}; it has {', '.join(map(repr, table.columns))}.")


def read_table(
    table: pd.DataFrame, time: str, columns: Sequence[str], time_format: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The times (n,) and float64 values (n, columns), in the table's own order. An empty cell is NaN."""
    if not len(table):
        raise ValueError("The table has no rows.")
    values = []
    for name in columns:
        cells = _column(table, name)
        values.append(pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan))
        for row in np.flatnonzero(~np.isfinite(values[-1]) & (cells.notna() & (cells != "")).to_numpy(bool))[:1]:
            raise ValueError(f"Column {name!r}, row {row + 1}: {cells.iloc[row]!r} is not a finite number.")
    return read_times(_column(table, time), f"Column {time!r}", time_format), torch.from_numpy(np.stack(values, axis=1))
