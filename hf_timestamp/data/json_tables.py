"""JSON and JSON Lines files."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

from .columns import USUAL_NAMES, loose_name
from .tables import SAMPLE_ROWS, by_column, flatten, nested_field
from .text_tables import MAX_LINE_CHARACTERS, TextFile

MAX_EXPANSION = 50  # no real text is compressed further
CHUNK_CHARACTERS = 2**22


def _has_field(records: list[Any], name: str) -> bool:
    fields = {loose_name(field) for record in records if isinstance(record, dict) for field in flatten(record)}
    return loose_name(name) in fields or any(nested_field(record, name) is not None for record in records)


class JsonFile(TextFile):
    """One object a line, which is streamed; or one document, which is read whole.

    Args:
        name, open_file, encoding: As in `TextFile`.
        size: The file's bytes on disk.
        wanted: The columns that were named, which choose between a document's arrays.
    """

    def __init__(
        self, name: str, open_file: Callable[[], Any], encoding: str, size: int, wanted: Sequence[str]
    ) -> None:
        super().__init__(name, open_file, encoding)
        self.max_characters = max(MAX_EXPANSION * size, MAX_LINE_CHARACTERS)
        self.wanted = wanted

    def _parse(self, text: str, first_line: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            line = first_line + min(error.lineno, len(text.splitlines())) - 1
            raise ValueError(f"{self.name}, line {line} is not valid JSON: {error.msg}.") from None
        except RecursionError:
            raise ValueError(f"{self.name}, line {first_line} nests its lists or objects too deeply.") from None

    def _is_lines(self) -> bool:
        with self.opened() as file:
            lines = iter(partial(file.readline, MAX_LINE_CHARACTERS), "")
            start = list(islice(filter(str.strip, lines), 2))
        if not start:
            raise ValueError(f"{self.name} is empty.")
        first, is_named_so = start[0].strip(), ".jsonl" in self.name.lower()
        if len(start[0]) == MAX_LINE_CHARACTERS:
            return is_named_so
        return first.startswith("{") and first.endswith("}") and (len(start) > 1 or is_named_so)

    def _whole_text(self) -> str:
        with self.opened() as file:
            chunks = iter(partial(file.read, CHUNK_CHARACTERS), "")
            text = list(islice(chunks, self.max_characters // CHUNK_CHARACTERS + 1))
            if next(chunks, None) is not None:
                raise ValueError(
                    f"{self.name} unpacks to one JSON document beyond the limit of {self.max_characters:,} characters. "
                    "Save it as JSON Lines, with one event on each."
                )
        return "".join(text)

    def _choose_array(self, arrays: dict[str, list[Any]]) -> list[Any]:
        """The one whose records have the named columns. With none named, it has a usual name for a text."""
        fitting = dict(arrays)
        for name, records in arrays.items():
            has_text = self.wanted or any(_has_field(records, text) for text in set.union(*USUAL_NAMES["text"]))
            if not has_text or not all(_has_field(records, column) for column in self.wanted):
                del fitting[name]
        if len(fitting) != 1:
            raise ValueError(
                f"{self.name} holds the arrays {list(fitting or arrays)[:40]}. Choose one with --text-column and "
                "--time-column (text= and time= in Python), by fields that it alone has."
            )
        return next(iter(fitting.values()))

    @cached_property
    def document(self) -> list[Any] | None:
        """The records of a file that is one document; None for JSON Lines."""
        if self._is_lines():
            return None
        document = self._parse(self._whole_text(), 1)
        if not isinstance(document, dict):
            return document if isinstance(document, list) else [document]
        lists = {name: value for name, value in flatten(document).items() if isinstance(value, list) and value}
        arrays = {name: value for name, value in lists.items() if isinstance(value[0], dict)}  # {"data": [...]}
        if arrays:
            return next(iter(arrays.values())) if len(arrays) == 1 else self._choose_array(arrays)
        # pandas' to_json writes a column for each name, as a list or with the rows' keys.
        columns = [dict(enumerate(value)) if isinstance(value, list) else value for value in document.values()]
        if columns and all(isinstance(cells, dict) and cells.keys() == columns[0].keys() for cells in columns):
            return [{name: cells[key] for name, cells in zip(document, columns, strict=True)} for key in columns[0]]
        return [document]

    def _lines(self) -> Iterator[tuple[int, Any]]:
        return ((line, self._parse(text, line)) for line, text in enumerate(self.lines(), 1) if not text.isspace())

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
