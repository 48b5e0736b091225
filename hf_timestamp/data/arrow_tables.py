"""Parquet files and `datasets` as tables."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from .tables import SAMPLE_ROWS, Table, Values, by_column, nested_field


def _has_json(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.JsonType) or any(_has_json(kind.field(index).type) for index in range(kind.num_fields))


def _decode_json(value: Any, kind: pa.DataType) -> Any:
    """A value of this type, with the objects that its strings of JSON spell."""
    if value is None or not _has_json(kind):
        return value
    if isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, dict):
        return {field.name: _decode_json(value[field.name], field.type) for field in kind}
    return [_decode_json(item, kind.value_type) for item in value]


def _as_values(column: pa.ChunkedArray, feature: Any) -> Values:
    if isinstance(feature, datasets.ClassLabel) and pa.types.is_integer(column.type):
        return pa.array(feature.names, pa.string()).take(pc.if_else(pc.less(column, 0), None, column))
    if _has_json(column.type):
        return [_decode_json(value, column.type) for value in column.to_pylist()]
    return column


def _as_list(values: Values) -> list[Any]:
    return values if isinstance(values, list) else values.to_pylist()


class ArrowTable(Table):
    """Any source of Arrow batches. `read` takes a batch size and the columns that are needed, or None for all."""

    def __init__(self, name: str, read: Callable[[int, list[str] | None], Iterable[pa.Table]]) -> None:
        self.name = name
        self.read = read

    def _flat(self, rows: int, columns: list[str] | None) -> Iterator[dict[str, Values]]:
        try:
            for table in self.read(rows, columns):
                while any(pa.types.is_struct(kind) for kind in table.schema.types):
                    table = table.flatten()
                names = [name for name in table.column_names if columns is None or name in columns]
                yield {name: _as_values(table[name], self._features.get(name)) for name in names}
        except pa.ArrowInvalid as error:
            raise ValueError(f"{self.name} cannot be read: {error}") from None

    @cached_property
    def _features(self) -> dict[str, Any]:
        """What `datasets` has noted of the columns, such as the names of a `ClassLabel`."""
        schema = next(iter(self.read(1, None))).schema
        is_noted = b"huggingface" in (schema.metadata or {})
        return datasets.Features.from_arrow_schema(schema).flatten() if is_noted else {}

    @cached_property
    def first_batch(self) -> dict[str, Values]:
        """The first values of each of Arrow's own columns."""
        return next(self._flat(SAMPLE_ROWS, None), {})

    def sample(self) -> dict[str, list[Any]]:
        sample: dict[str, list[Any]] = {}
        for name, values in self.first_batch.items():
            sample |= by_column({name: value} for value in _as_list(values))
        return sample

    def batches(self, columns: list[str]) -> Iterator[list[Values]]:
        # An item of a list, or a field of JSON, lies inside one of Arrow's own columns.
        holders = [
            max((held for held in self.first_batch if f"{name}.".startswith(f"{held}.")), key=len) for name in columns
        ]
        for batch in self._flat(self.batch_rows(holders), list(dict.fromkeys(holders))):
            yield [
                batch[name] if name == held else [nested_field({held: value}, name) for value in _as_list(batch[held])]
                for name, held in zip(columns, holders, strict=True)
            ]

    def records(self) -> Iterator[list[dict[str, Any]]]:
        return (table.to_pylist() for table in self.read(self.batch_rows(self.all_columns()), None))

    def schema(self) -> pa.Schema:
        return next(iter(self.read(1, None))).schema


def parquet_table(name: str, open_file: Callable[[], Any]) -> Table:
    """The Parquet file of this `name`, which `open_file` opens and decompresses."""

    def read(rows: int, columns: list[str] | None) -> Iterator[pa.Table]:
        with open_file() as file:
            # As nanoseconds, Spark's INT96 times would wrap around outside 1677 to 2262.
            batches = pq.ParquetFile(file, coerce_int96_timestamp_unit="us").iter_batches(rows, columns=columns)
            yield from (pa.Table.from_batches([batch]) for batch in batches)

    return ArrowTable(name, read)


def dataset_table(dataset: datasets.Dataset | datasets.IterableDataset, name: str) -> Table:
    """A `datasets` data set, which errors call by `name`."""
    table = ArrowTable(name, lambda rows, _: dataset.with_format("arrow").iter(rows))
    if dataset.info.builder_name == "json":  # it moves a time with a zone to UTC, and then forgets that it had one
        kinds = {column: getattr(values, "type", None) for column, values in table.first_batch.items()}
        table.columns_that_lost_zones = [column for column, kind in kinds.items() if kind == pa.timestamp("s")]
    return table
