"""Tables and JSON for `date` and `trust`."""

import json
from importlib import import_module
from typing import Any

import pandas as pd

from ..analysis.passages import one_line


def plots() -> Any:
    """Imported only when a plot is asked for, since matplotlib is slow to load."""
    return import_module("..analysis.readout_plots", __package__)


def show_time(time: pd.Timestamp, span: pd.Timedelta) -> str:
    """As precise as is worth printing beside `span`."""
    return time.isoformat(" ", "seconds")[: 10 if span > pd.Timedelta(days=30) else 19]


def print_table(title: str, table: pd.DataFrame, digits: str = ".4f") -> None:
    table = table.rename(index=one_line, columns=one_line).rename_axis(index=None, columns=None)
    print(f"\n{title}\n{table.to_string(float_format=lambda value: format(value, digits), na_rep='')}")


def by_time(values: pd.Series) -> dict[str, float]:
    return {time.isoformat(): value for time, value in values.items()}


def records(table: pd.DataFrame) -> list[dict[str, Any]]:
    return table.astype(object).where(table.notna(), None).to_dict("records")


def print_json(content: Any) -> None:
    print(json.dumps(content, default=pd.Timestamp.isoformat))
