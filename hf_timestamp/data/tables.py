"""From what a user names (files, a folder, a glob, a Hub data set, an object in memory) to rows in batches."""

import bz2
import codecs
import csv
import glob
import gzip
import io
import json
import logging
import lzma
import os
import re
import unicodedata
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from ..modeling.time_parsing import read_fields

logger = logging.getLogger(__name__)

BATCH_ROWS = 20_000
BATCH_BYTES = 32_000_000
SAMPLE_ROWS = 200

Values = Any  # a list or an Arrow array

FORMATS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet")
DELIMITERS = ",;\t|"
CSV_FIELD_LIMIT = 2**27  # above the limit on an event, whose own check gives the better message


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

    def records(self) -> Iterator[list[dict[str, Any]]]:
        return (table.to_pylist() for table in self.read(self.batch_rows(self.all_columns()), None))

    def schema(self) -> pa.Schema:
        return next(iter(self.read(SAMPLE_ROWS, None))).schema.remove_metadata()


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

    def records(self) -> Iterator[list[dict[str, Any]]]:
        yield self.frame.to_dict("records")

    @staticmethod
    def _values(part: pd.DataFrame, name: str) -> Values:
        if name not in part.columns:
            return [nested_field(record, name) for record in part.to_dict("records")]
        return pa.array(part[name]) if part[name].dtype.kind == "M" else part[name].tolist()


class TextFile(Table):
    """A file of text, as people save one. `open_file` opens and decompresses it."""

    def __init__(self, path: Path, open_file: Callable[[], Any], encoding: str) -> None:
        self.name = str(path)
        self.open_file = open_file
        self.encoding = encoding

    @contextmanager
    def lines(self) -> Iterator[io.TextIOWrapper]:
        """Opens the file as text, and names it in any error."""
        try:
            with self.open_file() as file:
                yield io.TextIOWrapper(file, self.encoding, newline="")
        except UnicodeError as error:
            raise ValueError(
                f"{self.name} is not valid {self.encoding.removesuffix('-sig')} ({error}). Name its encoding with "
                "--encoding (encoding= in Python), such as cp1252, latin-1 or utf-16."
            ) from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{self.name} cannot be read: {error}") from None

    @abstractmethod
    def rows(self) -> Iterator[tuple[int | None, Any]]:
        """Each row of data, with the line that it starts on if it has one."""

    @abstractmethod
    def pick(self, rows: list[Any], column: str) -> list[Any]:
        """One column of some rows."""

    def as_record(self, row: Any) -> dict[str, Any]:
        """One of the `rows`, with its cells by name."""
        return row

    def records(self) -> Iterator[list[dict[str, Any]]]:
        rows, size = self.rows(), self.batch_rows(list(self.sample()))
        while batch := [self.as_record(row) for _, row in islice(rows, size)]:
            yield batch

    def place(self, row: int) -> str:
        line, _ = next(islice(self.rows(), row, None))
        return super().place(row) + (f" (line {line})" if line else "")

    def batches(self, columns: list[str]) -> Iterator[list[Values]]:
        rows = self.rows()
        size = self.batch_rows(columns)
        while batch := [row for _, row in islice(rows, size)]:
            yield [[_composed(value) for value in self.pick(batch, name)] for name in columns]


def _composed(value: Any) -> Any:
    """macOS saves accents as separate characters; NFC is the same text as tokenizers know it."""
    return unicodedata.normalize("NFC", value) if type(value) is str else value


def _has_date(cells: list[str]) -> bool:
    return any(fields is not None and "year" in fields for _, fields in read_fields(cells))


class DelimitedFile(TextFile):
    """A CSV or TSV file. Every cell stays a string, so `NA` and `007` stay as typed."""

    def _records(self, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), CSV_FIELD_LIMIT))
        with self.lines() as lines:
            reader = csv.reader(lines, skipinitialspace=True, **dialect)
            line = 1
            try:
                for cells in reader:
                    if any(cells) and "".join(cells).strip():
                        yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                raise ValueError(f"{self.name}, line {line}: a quote is misplaced or never closed ({error}).") from None

    @cached_property
    def dialect(self) -> dict[str, Any]:
        """The arguments of `csv.reader`, with the delimiter that cuts the most rows to one width."""

        def evenness(delimiter: str) -> tuple[int, int]:
            widths = Counter(len(cells) for _, cells in islice(self._records(delimiter=delimiter), 50))
            return max(((rows, width) for width, rows in widths.items() if width > 1), default=(0, 0))

        dialect = {"delimiter": max(DELIMITERS, key=evenness), "strict": True}
        if dialect["delimiter"] == "\t":
            try:
                all(self._records(**dialect))
            except ValueError:  # many TSV writers never quote, so a text may start with a quotation mark
                dialect["quoting"] = csv.QUOTE_NONE
        return dialect

    @cached_property
    def header(self) -> tuple[int, list[str]]:
        """The first row that is about as full as the rows under it, and holds no date."""
        top = [(line, [c.strip() for c in cells]) for line, cells in islice(self._records(**self.dialect), 50)]
        if not top:
            raise ValueError(f"{self.name} is empty.")
        filled = [sum(map(bool, cells)) for _, cells in top]
        usual = sorted(filled)[len(filled) // 2]
        for index, (line, cells) in enumerate(top):
            is_full = filled[index] >= max(usual - 1, min(usual, 2))
            if not is_full or _has_date(cells):
                continue
            if any(_has_date(above) for _, above in top[:index] if sum(map(bool, above)) > 2):
                break  # the data began above this row
            below = top[index + 1][1] if index + 1 < len(top) else []
            header_is_below = all(below) and len(below) >= usual and not _has_date(below)
            if header_is_below and filled[index] < usual and cells[0]:
                continue  # a note or a row of group names
            if index:
                logger.warning(f"{self.name}: the header is on line {line}; the lines above it are not data.")
            return line, cells
        raise ValueError(f"{self.name} has no header row. Add a first line that names its columns.")

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        header_line, names = self.header
        named = 1 + max(index for index, name in enumerate(names) if name)
        for line, cells in self._records(**self.dialect):
            if line <= header_line:
                continue
            if len(cells) != named and (len(cells) < named or "".join(cells[len(names) :]).strip()):
                raise ValueError(
                    f"{self.name}, line {line} has {len(cells)} cells but the header has {named}. Put quotes around a "
                    f"text that holds {self.dialect['delimiter']!r} or a line break."
                )
            yield line, cells

    def pick(self, rows: list[Any], column: str) -> list[Any]:
        if self.header[1].count(column) > 1:
            raise ValueError(f"{self.name} has more than one column named {column!r}. Rename one.")
        index = self.header[1].index(column)
        return [cells[index].strip(" ") for cells in rows]

    @cached_property
    def _distinct_names(self) -> list[str]:
        names = self.header[1]
        return [f"{name} ({index + 1})" if name in names[:index] else name for index, name in enumerate(names)]

    def as_record(self, row: Any) -> dict[str, Any]:
        return dict(zip(self._distinct_names, row, strict=False))

    def sample(self) -> dict[str, list[Any]]:
        rows = [cells for _, cells in islice(self.rows(), SAMPLE_ROWS)]
        return {name: [cells[index] for cells in rows] for index, name in enumerate(self.header[1]) if name}


class JsonFile(TextFile):
    """One object a line, which is streamed; or one document, which is read whole."""

    def _parse(self, text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            line = first_line + min(error.lineno, len(text.splitlines())) - 1
            raise ValueError(f"{self.name}, line {line} is not valid JSON: {error.msg}.") from None

    @cached_property
    def document(self) -> list[Any] | None:
        """The records of a file that is one document; None for JSON Lines."""
        with self.lines() as lines:
            start = list(islice(filter(str.strip, lines), 2))
        if not start:
            raise ValueError(f"{self.name} is empty.")
        one_a_line = start[0].strip().startswith("{") and start[0].strip().endswith("}")
        if one_a_line and (len(start) > 1 or ".jsonl" in self.name.lower()):
            return None
        with self.lines() as lines:
            document = self._parse(lines.read(), 1)
        if not isinstance(document, dict):
            return document if isinstance(document, list) else [document]
        lists = [value for value in document.values() if isinstance(value, list) and value]
        if len(records := [found for found in lists if isinstance(found[0], dict)]) == 1:
            return records[0]  # {"data": [...]}
        # pandas' to_json writes a column for each name, as a list or with the rows' keys.
        columns = [dict(enumerate(value)) if isinstance(value, list) else value for value in document.values()]
        if columns and all(isinstance(cells, dict) and cells.keys() == columns[0].keys() for cells in columns):
            return [{name: cells[key] for name, cells in zip(document, columns, strict=True)} for key in columns[0]]
        return [document]

    def _lines(self) -> Iterator[tuple[int, Any]]:
        with self.lines() as lines:
            yield from ((line, self._parse(text, line)) for line, text in enumerate(lines, 1) if not text.isspace())

    def rows(self) -> Iterator[tuple[int | None, Any]]:
        rows = self._lines() if self.document is None else ((None, record) for record in self.document)
        for number, (line, record) in enumerate(rows, 1):
            if not isinstance(record, dict):
                raise ValueError(f"{self.name}, row {number} is not a JSON object with named fields.")
            yield line, record

    def pick(self, rows: list[Any], column: str) -> list[Any]:
        return [nested_field(record, column) for record in rows]

    def sample(self) -> dict[str, list[Any]]:
        return by_column(record for _, record in islice(self.rows(), SAMPLE_ROWS))

    def all_columns(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(flatten(record) for _, record in self.rows())))


def _open_zip(path: Path) -> Any:
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
    if len(members) != 1:
        raise ValueError(f"{path} holds {len(members)} files. Unpack it, and name the folder.")
    return archive.open(members[0])


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
    ".zip": _open_zip,
}


def _format(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


def _file_table(path: Path, encoding: str) -> Table:
    open_file = partial(OPENERS.get(path.suffix.lower(), partial(open, mode="rb")), path)
    kind = _format(path)
    if kind not in FORMATS:
        raise ValueError(f"{path} has none of the extensions {', '.join(FORMATS)} (before any {', '.join(OPENERS)}).")
    if kind == ".parquet":
        return parquet_table(path, open_file)
    if kind in (".csv", ".tsv"):
        return DelimitedFile(path, open_file, encoding)
    return JsonFile(path, open_file, encoding)


def _folder_files(folder: Path) -> list[Path]:
    names = glob.glob(f"{glob.escape(str(folder))}/**", recursive=True)  # unlike Path.rglob, it skips hidden files
    files = sorted(Path(name) for name in names if os.path.isfile(name))
    if others := [path.name for path in files if _format(path) not in FORMATS]:
        logger.warning(f"{folder}: left out {len(others):,} files that are not tables, such as {others[0]}.")
    if len(others) == len(files):
        raise ValueError(f"{folder} holds no {', '.join(FORMATS)} file.")
    return [path for path in files if _format(path) in FORMATS]


def _one_split(found: Any, name: str, split: str | None) -> Table:
    if isinstance(found, dict):
        chosen = split or ("train" if "train" in found or len(found) > 1 else next(iter(found)))
        if chosen not in found:
            raise ValueError(f"{name} has the splits {', '.join(found)}. Choose one with --data-split (split=).")
        if len(found) > 1 and split is None:
            logger.warning(f"{name}: reading the split {chosen!r}, of {', '.join(found)}.")
        found = found[chosen]
    return dataset_table(found, name)


def open_tables(data: Any, encoding: str, split: str | None, config: str | None) -> list[Table]:
    """A table for each file or data set in `data`. The arguments are those of `load_corpus`."""
    try:
        encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise ValueError(f"The encoding {encoding!r} is unknown. Try utf-8, cp1252, latin-1 or utf-16.") from None
    if isinstance(data, pd.DataFrame):
        return [FrameTable(data)]
    if isinstance(data, datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict):
        return [_one_split(data, "the data set", split)]
    if isinstance(data, list | tuple) and data:
        return [table for part in data for table in open_tables(part, encoding, split, config)]
    if not isinstance(data, str | os.PathLike):
        raise TypeError(f"A corpus is a path, a Hub name, a Dataset or a DataFrame, not a {type(data).__name__}.")
    path = Path(data).expanduser()
    if (path / "dataset_dict.json").exists() or ((path / "state.json").exists() and any(path.glob("*.arrow"))):
        return [_one_split(datasets.load_from_disk(path), str(path), split)]
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    files = [file for match in matches for file in (_folder_files(match) if match.is_dir() else [match])]
    if files:
        return [_file_table(file, encoding) for file in dict.fromkeys(files)]
    if _format(path) in FORMATS or not isinstance(data, str) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", data):
        raise FileNotFoundError(f"No file matches {data}.")
    try:
        return [_one_split(datasets.load_dataset(data, config), data, split)]
    except OSError as error:
        raise FileNotFoundError(f"{data} is not a file or a folder, and the Hub did not give it: {error}") from None
