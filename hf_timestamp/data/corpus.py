"""`load_corpus`: tables in, events out."""

import json
import logging
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ..modeling.clock import UNKNOWN_TIME
from ..modeling.instants import format_time
from ..modeling.processing_timestamp import MAX_EVENT_CHARACTERS
from ..modeling.source_names import as_name
from ..modeling.times import TimeError, TimeFormat, parse_times, read_time_column
from .columns import choose_columns
from .locations import open_tables
from .outliers import find_placeholders
from .store import READING_NOTE, TIME_TYPE, Store, corpus_times, open_store
from .tables import Table, Values

logger = logging.getLogger(__name__)

LABELS = dict.fromkeys(("1", "1.0", "true", "yes"), 1) | dict.fromkeys(("0", "0.0", "false", "no"), 0) | {"": -100}
TOTALS = ("total", "totals", "grand total")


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
    except UnicodeEncodeError as error:
        place = table.place(first_row + strings.index(error.object))
        raise ValueError(f"{place}: the {role} holds half of a character, {error.object[error.start]!a}.") from None


class _Reader:
    """Streams the tables' texts and names to a store while the parser takes their times."""

    def __init__(self, tables: list[Table], wanted: dict[str, str | None]) -> None:
        self.tables, self.wanted = tables, wanted
        self.first_rows: list[int] = []
        self.rows, self.has_text = 0, False

    def place(self, row: int) -> str:
        number = bisect_right(self.first_rows, row) - 1
        return self.tables[number].place(row - self.first_rows[number])

    def time_chunks(self, store: Store) -> Iterator[Any]:
        for table in self.tables:
            columns = choose_columns(table, self.wanted)
            self.wanted = dict(columns)  # what was guessed in the first file holds for the rest
            self.first_rows.append(self.rows)
            for batch in table.batches(list(columns.values())):
                values, first_row = dict(zip(columns, batch, strict=True)), self.rows - self.first_rows[-1]
                times = values.pop("time")
                strings = {role: _strings(found, table, first_row, role) for role, found in values.items()}
                text = self._checked_text(strings.pop("text"))
                labels = [
                    self._labels(strings.pop(role), columns[role]) for role in columns if role.startswith("label")
                ]
                names = {role: pc.if_else(pc.equal(found, ""), None, found) for role, found in strings.items()}
                if labels:
                    names["labels"] = pa.array(np.stack(labels, axis=1).tolist(), pa.list_(pa.int8()))
                if "outcome" in names:
                    names["outcome"] = self._outcomes(names["outcome"], columns["outcome"])
                store.write(pa.table({"text": text, **names}))
                self.rows += len(times)
                yield times

    def _labels(self, cells: pa.Array, name: str) -> np.ndarray:
        index = pc.index_in(pc.utf8_lower(cells.fill_null("")), pa.array(list(LABELS)))
        for row in np.flatnonzero(np.asarray(index.is_null()))[:1]:
            place, value = self.place(self.rows + int(row)), cells[int(row)].as_py()[:60]
            raise ValueError(f"{place}: the label {name!r} is {value!r}. Use 1 and 0, true and false, or yes and no.")
        return np.array(list(LABELS.values()))[np.asarray(index)]

    def _outcomes(self, cells: pa.Array, name: str) -> pa.Array:
        words = cells.to_pandas().str.strip().str.lower().replace("", None)
        numbers = pd.to_numeric(words.replace({word: str(LABELS[word]) for word in LABELS}), errors="coerce")
        for row in np.flatnonzero(words.notna() & ~np.isfinite(numbers))[:1]:
            place, value = self.place(self.rows + int(row)), cells[int(row)].as_py()[:60]
            raise ValueError(f"{place}: the outcome {name!r} is {value!r}. Use numbers, true and false, or yes and no.")
        return pa.array(numbers.astype(float))

    def _checked_text(self, text: pa.Array) -> pa.Array:
        text = text.fill_null("")
        lengths = np.asarray(pc.utf8_length(text))
        self.has_text |= bool(lengths.any())
        for row in np.flatnonzero(lengths > MAX_EVENT_CHARACTERS)[:1]:
            raise ValueError(
                f"{self.place(self.rows + int(row))}: the text has {lengths[row]:,} characters, and the limit is "
                f"{MAX_EVENT_CHARACTERS:,}. Split it into several rows."
            )
        return text


def _blank_placeholders(times: np.ndarray) -> None:
    if (placeholders := find_placeholders(times)).any():
        example = format_time(times[placeholders][0])
        logger.warning(f"{placeholders.sum():,} of {len(times):,} times are placeholders, such as {example}.")
        times[placeholders] = UNKNOWN_TIME


def _join(
    store: Store, schema: pa.Schema, columns: dict[str, np.ndarray], last_rows: list[int], description: str
) -> datasets.Dataset:
    """Copies the stored rows once to add their times, which are known only when the whole column has been seen."""
    counts: Counter[str] = Counter()
    times, schema = columns["timestamp"], schema.insert(1, pa.field("timestamp", TIME_TYPE))
    schema = pa.schema(field.with_type(TIME_TYPE) if field.name in columns else field for field in schema)
    with open_store(schema) as joined:
        end = 0
        for batch in store.reread():
            start, end = end, end + len(batch)
            undated, blank = times[start:end] == UNKNOWN_TIME, np.asarray(pc.equal(batch["text"], ""))
            keep = ~(undated & blank)
            counts["have neither a text nor a time, and were left out"] += int((~keep).sum())
            if end - 1 in last_rows and undated[-1] and batch["text"][-1].as_py().lower() in TOTALS:
                keep[-1] = False
                counts["are a table's line of totals, and were left out"] += 1
            counts['have no time, and count as "time unknown"'] += int((undated & keep).sum())
            counts["have no text"] += int((blank & keep).sum())
            parts = {name: values[start:end] for name, values in columns.items()}
            dated = {name: pa.array(part, TIME_TYPE, mask=part == UNKNOWN_TIME) for name, part in parts.items()}
            batch = pa.table([dated[name] if name in dated else batch[name] for name in schema.names], schema=schema)
            joined.write(batch if keep.all() else batch.filter(keep))
        for what, count in (+counts).items():
            logger.warning(f"{count:,} of {len(times):,} rows {what}.")
        return joined.finish(description)


def load_corpus(
    data: Any,
    text: str | None = None,
    time: str | None = None,
    source: str | None = None,
    stream: str | None = None,
    *,
    labels: Sequence[str] = (),
    outcome: str | None = None,
    outcome_time: str | None = None,
    timezone: str | None = None,
    date_order: str | None = None,
    time_unit: str | None = None,
    latest_year: int | None = None,
    time_defaults: dict[str, Any] | None = None,
    encoding: str = "utf-8",
    split: str | None = None,
    config: str | None = None,
) -> datasets.Dataset:
    """Reads every row of a corpus, in its own order, into a memory-mapped data set.

    Args:
        data: A file, a glob, a folder, a list of those, a Hub data set's name, a `Dataset` or a `DataFrame`.
        text, time: Column names, with dots for nested fields. Left out, the obvious column is taken.
        source: The column that says who wrote each event.
        stream: The column whose events belong in one timeline: a user, a thread, a feed.
        labels: Columns of yes-or-no labels. They become the column `labels`: lists of 1, 0, or -100 where empty.
        outcome, outcome_time: For `track_record`: how each claim turned out, as a number or a yes or no, and when that
            became known.
        timezone, date_order, time_unit, latest_year: See `TimeFormat`.
        time_defaults: A trained model's `processor.time_defaults`, to read this file as its training file was read.
        encoding: That of text files.
        split, config: Those of a Hub data set.

    Returns:
        The columns `text` and `timestamp` (microseconds, UTC; null if unknown), and any others that are named.
    """
    form = TimeFormat(timezone, date_order, time_unit, latest_year, time_defaults)
    roles = {"source": source, "stream": stream, "outcome": outcome, "outcome_time": outcome_time}
    names = {role: name for role, name in roles.items() if name is not None}
    wanted = {"text": text, "time": time, **names} | {f"label {number}": name for number, name in enumerate(labels)}
    reader = _Reader(open_tables(data, encoding, split, config), wanted)
    schema = pa.schema([(role, pa.float64() if role == "outcome" else pa.string()) for role in ("text", *names)])
    schema = schema.append(pa.field("labels", pa.list_(pa.int8()))) if labels else schema
    with open_store(schema) as store:
        try:
            timestamps, settled = read_time_column(reader.time_chunks(store), form)
            times = {"timestamp": timestamps}
            if outcome_time is not None:
                times["outcome_time"] = parse_times((batch["outcome_time"] for batch in store.reread()), form)
        except TimeError as error:
            raise ValueError(f"{reader.place(error.row)}: {error}") from None
        if not reader.has_text:
            problem = f"no text in its column {reader.wanted['text']!r}" if reader.rows else "no rows"
            raise ValueError(f"{reader.tables[0].name} has {problem}.")
        for column in times.values():
            _blank_placeholders(column)
        reading = json.dumps({"time_defaults": settled, "source_column": reader.wanted.get("source")})
        last_rows = [row - 1 for row in [*reader.first_rows[1:], reader.rows]]
        corpus = _join(store, schema, times, last_rows, READING_NOTE + reading)
    logger.info(f"Read {describe(corpus)}.")
    return corpus


def describe(corpus: datasets.Dataset) -> str:
    """The number of events and their range."""
    times = corpus_times(corpus)
    known = times[times != UNKNOWN_TIME]
    span = f" from {format_time(known.min())} to {format_time(known.max())} UTC" if len(known) else ""
    return f"{len(times):,} events{span}"
