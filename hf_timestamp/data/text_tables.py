"""What CSV and JSON files share: decoding, and the limit on a line."""

import codecs
import io
import lzma
import unicodedata
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

from .compression import zstd
from .tables import Table, Values

MAX_LINE_CHARACTERS = 2**26  # above the limit on an event, whose own check gives the better message
HALF_EMOJI = "hf_timestamp.half_emoji"


def _keep_half_emoji(error: Any) -> tuple[str, int]:
    """A text that was cut to a length can end in half an emoji. Any other bad byte means a wrong encoding."""
    if isinstance(error, UnicodeDecodeError) and error.object[error.start : error.end].startswith(b"\xf0\x9f"):
        return "\ud83d", error.end
    half, end = codecs.lookup_error("surrogatepass")(error)
    return str(half), end


codecs.register_error(HALF_EMOJI, _keep_half_emoji)


class TextFile(Table):
    """A file of text, as people save one. `open_file` opens and decompresses it."""

    def __init__(self, name: str, open_file: Callable[[], Any], encoding: str) -> None:
        self.name = name
        self.open_file = open_file
        self.encoding = encoding

    @contextmanager
    def opened(self) -> Iterator[io.TextIOWrapper]:
        """Opens the file as text, and names it in any error."""
        try:
            with self.open_file() as file:
                yield io.TextIOWrapper(file, self.encoding, errors=HALF_EMOJI, newline="")
        except UnicodeError as error:
            raise ValueError(
                f"{self.name} is not valid {self.encoding.removesuffix('-sig')} ({error}). Name its encoding with "
                "--encoding (encoding= in Python), such as cp1252, latin-1 or utf-16."
            ) from None
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise ValueError(f"{self.name} cannot be read: {error}") from None

    def lines(self) -> Iterator[str]:
        """Each line. No more of one is read than the limit."""
        with self.opened() as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise ValueError(
                        f"{self.name}, line {number} is longer than the limit of {MAX_LINE_CHARACTERS:,} characters. "
                        "Give each event a line of its own."
                    )
                yield line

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
