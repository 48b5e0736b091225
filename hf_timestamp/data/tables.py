"""Rows in batches, whatever holds them."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

logger = logging.getLogger(__name__)

BATCH_ROWS = 20_000
BATCH_BYTES = 32_000_000
SAMPLE_ROWS = 200

Values = Any  # a list or an Arrow array


def rows_that_fit(row_size: float) -> int:
    """How many rows of this many bytes make a batch."""
    return int(max(1, min(BATCH_ROWS, BATCH_BYTES / (row_size + 1))))


class Table(ABC):
    """Named columns. A nested field's name has dots, and so has an item of a list."""

    name: str
    columns_that_lost_zones: Collection[str] = ()

    @abstractmethod
    def sample(self) -> dict[str, list[Any]]:
        """The first values of each column."""

    @abstractmethod
    def batches(self, columns: list[str]) -> Iterator[list[Values]]:
        """All rows of the given columns."""

    @abstractmethod
    def records(self) -> Iterator[list[dict[str, Any]]]:
        """All rows in batches, with every cell as it was saved."""

    def schema(self) -> pa.Schema:
        """The Arrow types of the `records`."""
        return pa.unify_schemas(
            [pa.schema(pa.array(batch).type) for batch in self.records()], promote_options="permissive"
        )

    def all_columns(self) -> list[str]:
        """Every column, even one that the first rows lack."""
        return list(self.sample())

    def numbered_columns(self) -> list[str]:
        """The columns in the order by which they are numbered."""
        return list(self.sample())

    def has_item(self, name: str) -> bool:
        """Whether a name with a list's index in it, such as "versions.0.created", reaches anything."""
        if not any(name.startswith(f"{column}.") for column in self.sample()):
            return False
        return any(value is not None for (values,) in self.batches([name]) for value in values)

    def batch_rows(self, columns: list[str]) -> int:
        """Fewer rows to a batch where the texts are long."""
        sample = [values for name, values in self.sample().items() if name in columns]
        return rows_that_fit(sum(len(str(value)) / len(values) for values in sample for value in values))

    def place(self, row: int) -> str:
        """Where a person finds the row with this index."""
        return f"{self.name}, row {row + 1}"


def without_half_characters(texts: list[Any], name: str) -> list[Any]:
    """Drops the half of an emoji in which a text ends when it is cut to a length. `name` is the table's."""
    whole = [text and text.encode("utf-16", "surrogatepass").decode("utf-16", "ignore") for text in texts]
    if count := sum(one != other for one, other in zip(texts, whole, strict=True)):
        logger.warning(f"{name}: dropped half of a character from {count:,} cells.")
    return whole


def flatten(record: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """A record whose nested fields have dotted names."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def by_column(records: Iterable[Mapping[Any, Any]]) -> dict[str, list[Any]]:
    """Records as columns, with None where a record lacks a field."""
    rows = [flatten(record) for record in records]
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def nested_field(record: Any, name: str) -> Any:
    """The field with a dotted name, or None. Keys may hold dots themselves."""
    if not isinstance(record, dict):
        index, _, rest = name.partition(".")
        is_indexed = isinstance(record, list | tuple | np.ndarray) and re.fullmatch("-?[0-9]+", index)
        if not is_indexed or not -len(record) <= int(index) < len(record):
            return None
        return nested_field(record[int(index)], rest) if rest else record[int(index)]
    if name in record or "." not in name:
        return record.get(name)
    for key, value in record.items():
        if name.startswith(f"{key}."):
            return nested_field(value, name.removeprefix(f"{key}."))
    return None


class FrameTable(Table):
    """A pandas frame. A named index counts as a column."""

    name = "the data frame"

    def __init__(self, frame: pd.DataFrame) -> None:
        index = [name for name in frame.index.names if name is not None and name not in frame.columns]
        self.frame = (frame.reset_index(index) if index else frame).rename(columns=str)

    def sample(self) -> dict[str, list[Any]]:
        return by_column(self.frame.head(SAMPLE_ROWS).to_dict("records"))

    def all_columns(self) -> list[str]:
        return list(by_column(self.frame.to_dict("records")))

    def batches(self, columns: list[str]) -> Iterator[list[Values]]:
        size = self.batch_rows(columns)
        for start in range(0, len(self.frame), size):
            yield [self._values(self.frame.iloc[start : start + size], name) for name in columns]

    def records(self) -> Iterator[list[dict[str, Any]]]:
        yield self.frame.to_dict("records")

    @staticmethod
    def _values(part: pd.DataFrame, name: str) -> Values:
        if name not in part.columns:
            return [nested_field(record, name) for record in part.to_dict("records")]
        return pa.array(part[name]) if part[name].dtype.kind == "M" else part[name].tolist()
