"""CSV, TSV, JSON and JSON Lines files, as people save them."""

import csv
import io
import json
import logging
import lzma
import unicodedata
import zlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ..modeling.spellings import read_fields
from .tables import SAMPLE_ROWS, Table, Values, by_column, dig, flatten

logger = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
CSV_FIELD_LIMIT = 2**27  # above the limit on an event, whose own check gives the better message


class TextFile(Table):
    def __init__(self, path: Path, open_file: Callable[[], Any], encoding: str) -> None:
        self.name, self.open_file, self.encoding = str(path), open_file, encoding

    @contextmanager
    def lines(self) -> Iterator[io.TextIOWrapper]:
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

    def place(self, row: int) -> str:
        line, _ = next(islice(self.rows(), row, None))
        return super().place(row) + (f" (line {line})" if line else "")

    def batches(self, columns: list[str]) -> Iterator[list[Values]]:
        rows, size = self.rows(), self.batch_rows(columns)
        while batch := [row for _, row in islice(rows, size)]:
            picked = [self.pick(batch, name) for name in columns]
            # macOS saves accents as separate characters; NFC is the same text as tokenizers know it.
            yield [[unicodedata.normalize("NFC", v) if type(v) is str else v for v in values] for values in picked]


def _has_date(cells: list[str]) -> bool:
    return any(fields is not None and "year" in fields for _, fields in read_fields(cells))


class DelimitedFile(TextFile):
    """Every cell stays a string, so `NA` and `007` stay as typed."""

    def _records(self, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), CSV_FIELD_LIMIT))
        with self.lines() as lines:
            reader, line = csv.reader(lines, skipinitialspace=True, **dialect), 1
            try:
                for cells in reader:
                    if any(cells) and "".join(cells).strip():
                        yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                raise ValueError(f"{self.name}, line {line}: a quote is misplaced or never closed ({error}).") from None

    @cached_property
    def dialect(self) -> dict[str, Any]:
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
        for number, (line, cells) in enumerate(top):
            if filled[number] >= max(usual - 1, min(usual, 2)) and not _has_date(cells):
                if any(map(_has_date, (above for _, above in top[:number] if sum(map(bool, above)) > 2))):
                    break
                below = top[number + 1][1] if number + 1 < len(top) else []
                if filled[number] < usual and all(below) and len(below) >= usual and not _has_date(below) and cells[0]:
                    continue  # a note or a row of group names, right above the real header
                if number:
                    logger.warning(f"{self.name}: the header is on line {line}; the lines above it are not data.")
                return line, cells
        raise ValueError(f"{self.name} has no header row. Add a first line that names its columns.")

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        header_line, names = self.header
        named = len(names) - next(i for i, name in enumerate(reversed(names)) if name)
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
        columns = [dict(enumerate(v)) if isinstance(v, list) else v for v in document.values()]
        if columns and all(isinstance(c, dict) and c.keys() == columns[0].keys() for c in columns):  # pandas' to_json
            return [{name: column[key] for name, column in zip(document, columns, strict=True)} for key in columns[0]]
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
        return [dig(record, column) for record in rows]

    def sample(self) -> dict[str, list[Any]]:
        return by_column(record for _, record in islice(self.rows(), SAMPLE_ROWS))

    def all_columns(self) -> list[str]:
        return list(dict.fromkeys(chain.from_iterable(flatten(record) for _, record in self.rows())))
