"""`load_corpus`: tables in, events out."""

import json
import logging
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..modeling.constants import IGNORE_INDEX, MAX_EVENT_CHARACTERS, UNKNOWN_TIME
from ..modeling.time_parsing import (
    TimeError,
    TimeFormat,
    as_name,
    as_time_text,
    format_time,
    parse_times,
    read_time_column,
)
from ..modeling.time_spellings import is_no_time
from ..settings import FILE_ENCODING
from .columns import choose_columns, named_columns
from .messages import CHAT_FIELDS, ChatReader, find_chats
from .opening import Opening, open_tables
from .outliers import find_placeholders
from .store import READING_NOTE, TIME_TYPE, Store, corpus_times, open_store
from .tables import Table, Values, without_half_characters

logger = logging.getLogger(__name__)

LABEL_VALUES = {
    **dict.fromkeys(("1", "1.0", "true", "yes"), 1),
    **dict.fromkeys(("0", "0.0", "false", "no"), 0),
    "": IGNORE_INDEX,
}
MIDNIGHT = re.compile(r"[T ]00:00:00$")
TOTALS = ("total", "totals", "grand total")

Column = str | int


def _strings(values: Values, table: Table, first_row: int, role: str) -> pa.Array:
    """Any scalars as strings."""
    if not isinstance(values, list):
        if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
            return values.cast(pa.string())
        values = values.to_pylist()
    strings = list(values)
    for row, value in enumerate(values):
        if type(value) is str:
            continue
        if isinstance(value, list | dict | bytes | np.ndarray):
            raise ValueError(f"{table.place(first_row + row)}: the {role} is a {type(value).__name__}, not a string.")
        strings[row] = as_name(value)
    try:
        return pa.array(strings, pa.string())
    except UnicodeEncodeError:
        return pa.array(without_half_characters(strings, table.name), pa.string())


def _join_times(parts: list[Values]) -> list[str]:
    """A date and a time of day from columns of their own. Without a date, there is no time."""
    dates, *others = ([as_time_text(value) for value in part] for part in parts)
    dates = [MIDNIGHT.sub("", date) for date in dates]  # a typed date often comes as its midnight
    rows = zip(dates, *others, strict=True)
    return ["" if is_no_time(row[0]) else " ".join(part for part in row if not is_no_time(part)) for row in rows]


class _Reader:
    """Streams the tables' texts and names to a store while the parser takes their times."""

    def __init__(
        self, tables: list[Table], wanted: dict[str, Any], chats: ChatReader | None, timezone: str | None
    ) -> None:
        self.timezone = timezone
        self.tables = tables
        self.chats = chats
        self.wanted = wanted
        self.first_rows: list[int] = []
        self.rows = 0
        self.has_text = False

    def place(self, row: int) -> str:
        number = bisect_right(self.first_rows, row) - 1
        return self.tables[number].place(row - self.first_rows[number])

    def time_chunks(self, store: Store) -> Iterator[Any]:
        for table in self.tables:
            columns = self.chats.columns(table) if self.chats else choose_columns(table, self.wanted)
            self._check_zones(table, columns.get("time"))
            self.wanted |= columns  # what was guessed in the first file holds for the rest
            self.first_rows.append(self.rows)
            for batch in table.batches(list(columns.values())):
                values = dict(zip(columns, batch, strict=True))
                if later_parts := [role for role in columns if role.startswith("time ")]:
                    values["time"] = _join_times([values["time"], *map(values.pop, later_parts)])
                if self.chats is None:
                    times = values.pop("time")
                    first_row = self.rows - self.first_rows[-1]
                    strings = {role: _strings(cells, table, first_row, role) for role, cells in values.items()}
                    events = self._events(strings, columns)
                else:
                    events, times = self.chats.read(values, lambda row: self.place(self.rows + row))
                self._check_text(events["text"])
                store.write(events)
                self.rows += len(events)
                yield times

    def _check_zones(self, table: Table, column: str | None) -> None:
        if column in table.columns_that_lost_zones and self.timezone not in (None, "UTC"):
            raise ValueError(
                f"{table.name}: `datasets` has read {column!r} from JSON, and dropped any zone that its times named, "
                f"such as Z. So {self.timezone} might shift them wrongly. Give the JSON files themselves, or cast the "
                "column to strings if its times name no zone."
            )

    def _events(self, strings: dict[str, pa.Array], columns: dict[str, str]) -> pa.Table:
        """One batch's events without their times, from each role's cells and its column's name."""
        events = {"text": strings["text"].fill_null("")}
        labels = []
        for role, cells in strings.items():
            if role.startswith("label "):
                labels.append(self._labels(cells, columns[role]))
            elif role != "text":
                events[role] = pc.if_else(pc.equal(cells, ""), None, cells)
        if labels:
            events["labels"] = pa.array(np.stack(labels, axis=1).tolist(), pa.list_(pa.int8()))
        if "outcome" in events:
            events["outcome"] = self._outcomes(events["outcome"], columns["outcome"])
        return pa.table(events)

    def _refuse_any(self, is_wrong: Any, problem: Callable[[int], str]) -> None:
        """Names the place and the `problem` of this batch's first wrong row, if it has one."""
        if is_wrong.any():
            row = int(np.argmax(is_wrong))
            raise ValueError(f"{self.place(self.rows + row)}: {problem(row)}")

    def _labels(self, cells: pa.Array, name: str) -> np.ndarray:
        index = pc.index_in(pc.utf8_lower(cells.fill_null("")), pa.array(list(LABEL_VALUES)))
        self._refuse_any(
            np.asarray(index.is_null()),
            lambda row: (
                f"the label {name!r} is {cells[row].as_py()[:60]!r}. Use 1 and 0, true and false, or yes and no."
            ),
        )
        return np.array(list(LABEL_VALUES.values()))[np.asarray(index)]

    def _outcomes(self, cells: pa.Array, name: str) -> pa.Array:
        words = cells.to_pandas().str.strip().str.lower().replace("", None)
        digits = words.replace({word: str(value) for word, value in LABEL_VALUES.items()})
        numbers = pd.to_numeric(digits, errors="coerce")
        self._refuse_any(
            words.notna() & ~np.isfinite(numbers),
            lambda row: (
                f"the outcome {name!r} is {cells[row].as_py()[:60]!r}. Use numbers, true and false, or yes and no."
            ),
        )
        return pa.array(numbers.astype(float))

    def _check_text(self, text: pa.Array) -> None:
        lengths = np.asarray(pc.utf8_length(text))
        self.has_text |= bool(lengths.any())
        advice = f"the limit is {MAX_EVENT_CHARACTERS:,}. Split it into several rows."
        self._refuse_any(
            lengths > MAX_EVENT_CHARACTERS, lambda row: f"the text has {lengths[row]:,} characters, and {advice}"
        )


def _blank_placeholders(times: np.ndarray) -> None:
    if (placeholders := find_placeholders(times)).any():
        example = format_time(times[placeholders][0])
        logger.warning(f"{placeholders.sum():,} of {len(times):,} times are placeholders, such as {example}.")
        times[placeholders] = UNKNOWN_TIME


def _with_times(
    store: Store,
    schema: pa.Schema,
    columns: dict[str, np.ndarray],
    message_times: pa.Array | None,
    last_rows: list[int],
    keep_blank_rows: bool,
    description: str,
) -> datasets.Dataset:
    """Copies the stored rows once to add their times, which are known only when the whole column has been seen."""
    counts: Counter[str] = Counter()
    times = columns["timestamp"]
    schema = schema.insert(1, pa.field("timestamp", TIME_TYPE))
    schema = pa.schema(field.with_type(TIME_TYPE) if field.name in columns else field for field in schema)
    if message_times is not None:
        schema = schema.append(pa.field("message_times", message_times.type))
    with open_store(schema) as joined:
        end = 0
        for batch in store.reread():
            start, end = end, end + len(batch)
            undated = times[start:end] == UNKNOWN_TIME
            blank = np.asarray(pc.equal(batch["text"], ""))
            keep = ~(undated & blank) | keep_blank_rows
            counts["have neither a text nor a time, and were left out"] += int((~keep).sum())
            if (
                not keep_blank_rows
                and end - 1 in last_rows
                and undated[-1]
                and batch["text"][-1].as_py().lower() in TOTALS
            ):
                keep[-1] = False
                counts["are a table's line of totals, and were left out"] += 1
            if "label" in schema.names:
                unlabelled = keep & np.asarray(batch["label"].is_null())
                counts["have no label, and were left out"] += int(unlabelled.sum())
                keep &= ~unlabelled
            counts['have no time, and count as "time unknown"'] += int((undated & keep).sum())
            counts["have no text"] += int((blank & keep).sum())
            parts = {name: values[start:end] for name, values in columns.items()}
            dated = {name: pa.array(part, TIME_TYPE, mask=part == UNKNOWN_TIME) for name, part in parts.items()}
            if message_times is not None:
                dated["message_times"] = message_times[start:end]
            batch = pa.table([dated[name] if name in dated else batch[name] for name in schema.names], schema=schema)
            joined.write(batch if keep.all() else batch.filter(keep))
        for what, count in counts.items():
            if count:
                logger.warning(f"{count:,} of {len(times):,} rows {what}.")
        return joined.finish(description)


@contextmanager
def _refusing_depth(tables: list[Table]) -> Iterator[None]:
    try:
        yield
    except RecursionError:
        names = ", ".join(table.name for table in tables[:5])
        raise ValueError(f"A record of {names} nests its lists or objects too deeply.") from None


def load_corpus(
    data: Any,
    text: Column | None = None,
    time: Column | Sequence[Column] | None = None,
    source: Column | None = None,
    stream: Column | None = None,
    *,
    label: Column | None = None,
    labels: Sequence[str] = (),
    outcome: str | None = None,
    outcome_time: str | None = None,
    timezone: str | None = None,
    date_order: str | None = None,
    time_unit: str | None = None,
    latest_year: int | None = None,
    time_format: str | None = None,
    time_defaults: dict[str, Any] | None = None,
    header: bool = True,
    encoding: str = FILE_ENCODING,
    keep_blank_rows: bool = False,
    split: str | None = None,
    config: str | None = None,
) -> datasets.Dataset:
    """Reads every row of a corpus, in its own order, into a memory-mapped data set.

    Args:
        data: A file, a glob, a folder, a list of those, a Hub data set's name, a `Dataset` or a `DataFrame`.
        text, time: Column names, with dots for nested fields and lists' items, or numbers from 0. Left out, the obvious
            column is taken. The text may be a column of chats, whose messages may have their own times and sources.
            The time may be a list, of a date's column and a clock's.
        source: The column that says who wrote each event.
        stream: The column whose events belong in one timeline: a user, a thread, a feed.
        label: The column that names each event's class. A row that has none is left out.
        labels: Columns of yes-or-no labels. They become the column `labels`: lists of 1, 0, or -100 where empty.
        outcome, outcome_time: For `track_record`: how each claim turned out, as a number or a yes or no, and when that
            became known.
        timezone, date_order, time_unit, latest_year, time_format: See `TimeFormat`.
        time_defaults: A trained model's `processor.time_defaults`, to read this file as its training file was read.
        header: Whether a CSV file or a workbook has one.
        encoding: That of text files.
        keep_blank_rows: Whether a row with neither a text nor a time stays, and a line of totals.
        split, config: Those of a Hub data set. `split` also names a workbook's sheet.

    Returns:
        The columns `text` and `timestamp` (microseconds, UTC; null if unknown), and any others that are named. A chat
        is one row, at the time of its latest message. It also has `messages` and `tools` as JSON, and the lists
        `message_times` and `source`.
    """
    form = TimeFormat(timezone, date_order, time_unit, latest_year, time_defaults, time_format)
    roles = {"source": source, "stream": stream, "label": label, "outcome": outcome, "outcome_time": outcome_time}
    names = {role: name for role, name in roles.items() if name is not None}
    first_part, *later_parts = time if isinstance(time, list | tuple) and time else [time]
    wanted = {"text": text, "time": first_part, **names}
    wanted |= {f"time {number}": name for number, name in enumerate(later_parts)}
    wanted |= {f"label {number}": name for number, name in enumerate(labels)}
    if label is not None and labels:
        raise ValueError("Give --label-column for one class of several, or --label-columns for yes-or-no labels.")
    tables = open_tables(data, Opening(encoding, split, config, header, named_columns(text, time)))
    with _refusing_depth(tables):
        chats = find_chats(tables[0], wanted)
    reader = _Reader(tables, wanted, chats, timezone or (time_defaults or {}).get("timezone"))
    schema = pa.schema([(role, pa.float64() if role == "outcome" else pa.string()) for role in ("text", *names)])
    if labels:
        schema = schema.append(pa.field("labels", pa.list_(pa.int8())))
    if chats is not None:
        schema = CHAT_FIELDS
    with open_store(schema) as store, _refusing_depth(tables):
        try:
            timestamps, settled = read_time_column(reader.time_chunks(store), form)
            times = {"timestamp": timestamps}
            if outcome_time is not None:
                times["outcome_time"] = parse_times((batch["outcome_time"] for batch in store.reread()), form)
        except TimeError as error:
            raise ValueError(f"{reader.place(chats.row_of(error.row) if chats else error.row)}: {error}") from None
        if not reader.has_text:
            problem = f"no text in its column {reader.wanted['text']!r}" if reader.rows else "no rows"
            raise ValueError(f"{reader.tables[0].name} has {problem}.")
        for column in times.values():
            _blank_placeholders(column)
        message_times = None
        if chats is not None:
            times["timestamp"], message_times = chats.spread(timestamps)
        columns = {role: reader.wanted.get(role) for role in ("text", "time", "label")} | {"labels": list(labels)}
        if later_parts:
            columns["time"] = [name for role, name in reader.wanted.items() if role.partition(" ")[0] == "time"]
        reading = {
            "time_defaults": settled,
            "source_column": reader.wanted.get("source"),
            "columns": {role: name for role, name in columns.items() if name},
        }
        last_rows = [row - 1 for row in [*reader.first_rows[1:], reader.rows]]
        corpus = _with_times(
            store, schema, times, message_times, last_rows, keep_blank_rows, READING_NOTE + json.dumps(reading)
        )
    if label is not None and not len(corpus):
        raise ValueError(f"{tables[0].name} has no label in its column {label!r}.")
    logger.info(f"Read {describe_corpus(corpus)}.")
    return corpus


def describe_corpus(corpus: datasets.Dataset) -> str:
    """The number of events and their range."""
    times = corpus_times(corpus)
    known = times[times != UNKNOWN_TIME]
    span = f" from {format_time(known.min())} to {format_time(known.max())} UTC" if len(known) else ""
    return f"1 event{span}" if len(times) == 1 else f"{len(times):,} events{span}"
