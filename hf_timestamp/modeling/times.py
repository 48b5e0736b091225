"""The one time parser. What a single value leaves open is decided for the whole column, or refused."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from .clock import SECOND_US, UNKNOWN_TIME
from .configuration_timestamp import require_choice
from .instants import INVALID, UNIT_NANOSECONDS, format_time, from_calendar, from_local, from_number, in_range
from .spellings import Fields, read_fields

DATE_ORDERS = ("dmy", "mdy", "ymd")
TIME_UNITS = ("year", "yyyymmdd", "spreadsheet", *UNIT_NANOSECONDS)


@dataclass(frozen=True)
class TimeFormat:
    """Settles what the values themselves leave open.

    Args:
        timezone: The IANA zone of times that name none. UTC by default.
        date_order: The order of a date such as 01/02/03: "dmy", "mdy" or "ymd".
        time_unit: What a plain number is: "year", "yyyymmdd", a "spreadsheet"'s day number, or an epoch in "s", "ms",
            "us" or "ns".
        latest_year: The latest year that a two-digit year can mean. This year by default.
        time_defaults: How a model's training file was read, as its processor keeps it. These stand in for options that
            are not given: the date order wherever it fits, and the unit for numbers as long as the file's were.
    """

    timezone: str | None = None
    date_order: str | None = None
    time_unit: str | None = None
    latest_year: int | None = None
    time_defaults: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.date_order is not None:
            require_choice("date_order", self.date_order, DATE_ORDERS)
        if self.time_unit is not None:
            require_choice("time_unit", self.time_unit, TIME_UNITS)
        try:
            if self.timezone is not None:
                ZoneInfo(self.timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"timezone is {self.timezone!r}; give an IANA name such as Europe/Paris.") from None


TIME_OPTIONS = tuple(TimeFormat.__dataclass_fields__)


class TimeError(ValueError):
    """A time that cannot be read. `row` counts from 0 over the whole column."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


def is_missing(value: Any) -> bool:
    """None, NaN, NaT, pandas' NA or an Arrow null."""
    if isinstance(value, str):
        return False
    return value is None or str(value) in ("nan", "NaT", "<NA>", "None")


def as_python(value: Any) -> Any:
    """An Arrow, NumPy or torch scalar as a plain Python value."""
    if hasattr(value, "as_py"):
        return value.as_py()
    return value.item() if hasattr(value, "item") and not isinstance(value, np.datetime64) else value


def _as_text(value: Any) -> str:
    value = as_python(value)
    if is_missing(value):
        return ""
    if isinstance(value, float):
        return np.format_float_positional(value, trim="-")
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    return value.isoformat() if isinstance(value, date) else str(value)


def _show(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


@dataclass
class _Undecided:
    """The rows that have several readings, and their times under each reading that has fitted every row so far."""

    option: str
    readings: dict[str, list[np.ndarray]]
    rows: list[np.ndarray] = field(default_factory=list)
    first: tuple[int, str] = (0, "")
    refuted_by: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, rows: np.ndarray, offset: int, texts: list[str], times: dict[str, np.ndarray]) -> None:
        if not self.rows:
            self.first = (offset + int(rows[0]), texts[rows[0]])
        self.rows.append(rows + offset)
        for reading, found in times.items():
            bad = rows[found == INVALID]
            if len(bad):
                del self.readings[reading]
                self.refuted_by[reading] = (offset + int(bad[0]), texts[bad[0]])
            else:
                self.readings[reading].append(found)
        if not self.readings:
            row, text = max(self.refuted_by[reading] for reading in times)
            others = [self.refuted_by[r] for r in ("dmy", "mdy") if self.refuted_by.get(r, (row,))[0] != row]
            clash = f" in the same day and month order as {_show(others[0][1])}" if others else ""
            raise TimeError(f"cannot read {_show(text)} as a time{clash}.", row)

    def ambiguous(self, times: dict[str, np.ndarray]) -> TimeError:
        choices = ", ".join(f"{name} ({format_time(found[0])})" for name, found in times.items())
        flag = "--" + self.option.replace("_", "-")
        message = f"{_show(self.first[1])} is ambiguous, and no other value settles it."
        return TimeError(f"{message} Set {flag} ({self.option}= in Python) to one of: {choices}.", self.first[0])


def _likely_orders(times: dict[str, np.ndarray], dashes: bool, usual: str | None) -> list[str]:
    """The `usual` order if it fits. Year-first is a rival only with dashes, or where it spans much less time."""
    if usual is not None and usual in times:
        return [usual]
    year_last = [name for name in times if name != "ymd"]
    if "ymd" in times and (dashes or all(2 * np.ptp(times["ymd"]) < np.ptp(times[name]) for name in year_last)):
        return list(times) if year_last else []
    return year_last


def _likely_units(times: dict[str, np.ndarray]) -> list[str]:
    def within(name: str, first: str, last: str) -> bool:
        found = times[name].view("datetime64[us]") if name in times else None
        return found is not None and found.min() >= np.datetime64(first) and found.max() < np.datetime64(last)

    if within("year", "0999-12-30", "3000"):
        return ["year"]
    if within("yyyymmdd", "1900", "2100"):
        return []  # it is a valid epoch too
    likely = []
    for name in UNIT_NANOSECONDS.keys() & times.keys():
        # Too fine a unit squeezes times against 1970. So a unit needs a time 3 to 300 years from 1970, and none within
        # months of it (a year, or a coarser unit, among the rows) unless the column really runs through 1970.
        seconds = np.abs(times[name]) // SECOND_US
        squeezed = ((times[name] != 0) & (seconds < 10**7)).any() and times[name].min() > -(10**7) * SECOND_US
        if ((seconds >= 10**8) & (seconds < 10**10)).any() and not squeezed:
            likely.append(name)
    return likely


def _in_order(fields: Fields, order: str) -> Fields:
    first, middle, last = fields["first"], fields["middle"], fields["year"]
    if order == "ymd":
        return {**fields, "year": first, "month": middle, "day": np.where(fields["year_digits"] == 2, last, 0)}
    return {**fields, "day": first, "month": middle} if order == "dmy" else {**fields, "day": middle, "month": first}


def read_time_column(chunks: Iterable[Any], form: TimeFormat) -> tuple[np.ndarray, dict[str, Any]]:
    """`parse_times`, and also the `time_defaults` that read later times as this column was read."""
    defaults = dict(form.time_defaults or {})
    given = {name: value for name, value in vars(form).items() if value is not None and name != "time_defaults"}
    settled = defaults | given
    zone, latest_year = settled.get("timezone"), settled.get("latest_year") or datetime.now(UTC).year
    # "1863" is still a year to a model whose file counted in seconds.
    usual_digits = [] if form.time_unit else defaults.get("number_digits", [])
    dates = _Undecided("date_order", {order: [] for order in DATE_ORDERS if form.date_order in (None, order)})
    numbers = _Undecided("time_unit", {unit: [] for unit in TIME_UNITS if form.time_unit in (None, unit)})
    parts, offset, dashes, digits = [np.empty(0, dtype=np.int64)], 0, False, set()
    for chunk in chunks:
        texts: Any
        if str(getattr(chunk, "type", "")).startswith("timestamp"):  # an Arrow column, which holds UTC if it has a zone
            texts = np.asarray(chunk).astype("datetime64[us]")
            times = from_local(texts.view(np.int64), None if chunk.type.tz else zone)
        else:
            chunk = chunk.to_pylist() if hasattr(chunk, "to_pylist") else chunk
            texts = [value if isinstance(value, str) else _as_text(value) for value in chunk]
            times = np.full(len(texts), UNKNOWN_TIME)
            for rows, fields in read_fields(texts):
                if fields is None:
                    times[rows] = INVALID
                elif "whole" in fields and fields["whole_digits"][0] in usual_digits:
                    times[rows] = from_number(fields, defaults["time_unit"], zone)
                elif "whole" in fields:
                    numbers.add(rows, offset, texts, {u: from_number(fields, u, zone) for u in numbers.readings})
                    digits.add(int(fields["whole_digits"][0]))
                elif "first" in fields:
                    found = {o: from_calendar(_in_order(fields, o), zone, latest_year) for o in dates.readings}
                    dates.add(rows, offset, texts, found)
                    dashes |= bool(fields["dashes"][0])
                else:
                    times[rows] = from_calendar(fields, zone, latest_year)
        for row in np.flatnonzero(~in_range(times) & (times != UNKNOWN_TIME))[:1]:
            raise TimeError(f"cannot read {_show(str(texts[row]))} as a time.", offset + int(row))
        parts.append(times)
        offset += len(times)

    column = np.concatenate(parts)
    likely_orders = partial(_likely_orders, dashes=dashes, usual=defaults.get("date_order"))
    for undecided, likely in ((dates, likely_orders), (numbers, _likely_units)):
        if undecided.rows:
            options = {name: np.concatenate(found) for name, found in undecided.readings.items()}
            chosen = list(options) if getattr(form, undecided.option) else likely(options)
            if not chosen or any((options[name] != options[chosen[0]]).any() for name in chosen[1:]):
                raise undecided.ambiguous({name: options[name] for name in chosen or options})
            column[np.concatenate(undecided.rows)] = options[chosen[0]]
            if len(chosen) == 1:
                settled[undecided.option] = chosen[0]
    if "time_unit" in settled:
        same_unit = settled["time_unit"] == defaults.get("time_unit")
        settled["number_digits"] = sorted(digits.union(defaults["number_digits"]) if same_unit else digits)
    return column, settled


def parse_times(chunks: Iterable[Any], form: TimeFormat | None = None) -> np.ndarray:
    """Reads one column, given as consecutive chunks, as int64 microseconds since 1970 in UTC.

    An empty value gives `UNKNOWN_TIME`. An unreadable or ambiguous one raises a `TimeError`.
    """
    return read_time_column(chunks, form or TimeFormat())[0]
