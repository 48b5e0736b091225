"""Writes rows to a file, a batch at a time."""

import csv
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

OUTPUT_FORMATS = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")

Batches = Iterable[list[dict[str, Any]]]


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def spreadsheet_cell(value: Any) -> str:
    """A cell as text. One that a spreadsheet would run as a formula gets an apostrophe in front."""
    if isinstance(value, list | dict):
        value = _as_json(value)
    text = "" if value is None else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _write_text(path: Path, names: list[str], batches: Batches) -> None:
    kind = path.suffix.lower()
    rows = (row for batch in batches for row in batch)
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        if kind in (".csv", ".tsv"):
            # Every cell is quoted, so that a spreadsheet that splits at semicolons finds no formula inside one.
            writer = csv.writer(file, delimiter="," if kind == ".csv" else "\t", quoting=csv.QUOTE_ALL)
            writer.writerow(map(spreadsheet_cell, names))
            writer.writerows([spreadsheet_cell(row.get(name)) for name in names] for row in rows)
        elif kind == ".json":
            file.write("[\n")
            file.writelines((",\n" if number else "") + _as_json(row) for number, row in enumerate(rows))
            file.write("\n]\n")
        else:
            file.writelines(_as_json(row) + "\n" for row in rows)


def check_output(path: Path, overwrite: bool) -> None:
    """Refuses a file that cannot be written, or should not be."""
    if path.suffix.lower() not in OUTPUT_FORMATS:
        raise ValueError(f"{path} must end in one of {', '.join(OUTPUT_FORMATS)}.")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} already exists. Choose another --output, or add --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)


def write_table(path: Path, names: list[str], schema: Callable[[], pa.Schema], batches: Batches) -> None:
    """The file appears only when it is whole. `schema` is called only for Parquet, since it may take a pass."""
    with TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        staged = Path(scratch, path.name)
        if path.suffix.lower() != ".parquet":
            _write_text(staged, names, batches)
        else:
            try:
                with pq.ParquetWriter(staged, schema()) as writer:
                    for batch in batches:
                        writer.write_table(pa.Table.from_pylist(batch, writer.schema))
            except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
                raise ValueError(f"A column mixes types, which Parquet cannot hold ({error}). Write .jsonl.") from None
        staged.replace(path)
