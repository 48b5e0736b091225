"""One way to read rows in batches, and the tables that have typed columns: Parquet, `datasets` and pandas."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

BATCH_ROWS = 20_000
BATCH_BYTES = 32_000_000
SAMPLE_ROWS = 200

Values = Any  # a list or an Arrow array


def rows_that_fit(row_size: float) -> int:
    """How many rows of this many bytes make a batch."""
    return int(max(1, min(BATCH_ROWS, BATCH_BYTES / (row_size + 1))))


class Table(ABC):
    """Named columns. A nested field's name has dots."""

    name: str

    @abstractmethod
    def sample(self) -> dict[str, list[Any]]:
        """The first values of each column."""

    @abstractmethod
    def batches(self, columns: list[str]) -> Iterator[list[Values]]:
        """All rows of the given columns."""

    def all_columns(self) -> list[str]:
        """Every column, even one that the first rows lack."""
        return list(self.sample())

    def batch_rows(self, columns: list[str]) -> int:
        """Fewer rows to a batch where the texts are long."""
        sample = [values for name, values in self.sample().items() if name in columns]
        return rows_that_fit(sum(len(str(value)) / len(values) for values in sample for value in values))

    def place(self, row: int) -> str:
        """Where a person finds the row with this index."""
        return f"{self.name}, row {row + 1}"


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
        return None
    if name in record or "." not in name:
        return record.get(name)
    for key, value in record.items():
        if name.startswith(f"{key}."):
            return nested_field(value, name.removeprefix(f"{key}."))
    return None


class ArrowTable(Table):
    """Any source of Arrow batches. `read` takes a batch size and the columns that are needed, or None for all."""

    def __init__(self, name: str, read: Callable[[int, list[str] | None], Iterable[pa.Table]]) -> None:
        self.name = name
        self.read = read

    def _flat(self, rows: int, columns: list[str] | None) -> Iterator[pa.Table]:
        try:
            for table in self.read(rows, columns):
                while any(pa.types.is_struct(kind) for kind in table.schema.types):
                    table = table.flatten()
                yield table
        except pa.ArrowInvalid as error:
            raise ValueError(f"{self.name} cannot be read: {error}") from None

    def sample(self) -> dict[str, list[Any]]:
        return next((table.to_pydict() for table in self._flat(SAMPLE_ROWS, None)), {})

    def batches(self, columns: list[str]) -> Iterator[list[Values]]:
        return ([table[name] for name in columns] for table in self._flat(self.batch_rows(columns), columns))


def parquet_table(path: Path, open_file: Callable[[], Any]) -> Table:
    """The Parquet file at `path`, which `open_file` opens and decompresses."""

    def read(rows: int, columns: list[str] | None) -> Iterator[pa.Table]:
        with open_file() as file:
            batches = pq.ParquetFile(file).iter_batches(rows, columns=columns and list(dict.fromkeys(columns)))
            yield from (pa.Table.from_batches([batch]) for batch in batches)

    return ArrowTable(str(path), read)


def dataset_table(dataset: datasets.Dataset | datasets.IterableDataset, name: str = "the data set") -> Table:
    """A `datasets` data set, which errors call by `name`."""
    return ArrowTable(name, lambda rows, _: dataset.with_format("arrow").iter(rows))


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

    @staticmethod
    def _values(part: pd.DataFrame, name: str) -> Values:
        if name not in part.columns:
            return [nested_field(record, name) for record in part.to_dict("records")]
        return pa.array(part[name]) if part[name].dtype.kind == "M" else part[name].tolist()
