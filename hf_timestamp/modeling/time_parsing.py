"""Times as people write them, to int64 microseconds since 1970 and back.

A column is read in three steps: `read_fields` turns spellings into numeric fields, `_from_calendar` and `_from_number`
turn fields into instants, and `read_time_column` decides for the whole column what single values leave open.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache, partial
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from .configuration_timestamp import CYCLE_SECONDS, DAY_US, SECOND_US, UNKNOWN_TIME, require_choice

INVALID = UNKNOWN_TIME + 1  # stands for fields that name no instant
FIRST_US = int(np.datetime64("0001-01-02", "us").astype(np.int64))
LAST_US = int(np.datetime64("9999-12-31T23:59:59.999999", "us").astype(np.int64))
SPREADSHEET_DAYS_TO_1970 = 25_569  # from 1899-12-30
UNIT_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
DATE_ORDERS = ("dmy", "mdy", "ymd")
TIME_UNITS = ("year", "yyyymmdd", "spreadsheet", *UNIT_NANOSECONDS)

NOW, UNKNOWN = "now", "unknown"  # in a call, but never in a file

MAX_CHARACTERS = 100
_ZEROS = str.maketrans("123456789", "0" * 9)
_MONTHS = "january february march april may june july august september october november december".split()
_MONTH_NUMBERS = {name: n for n, month in enumerate(_MONTHS, 1) for name in (month, month[:3])} | {"sept": 9}
_ZONE_HOURS = {"z": 0, "ut": 0, "utc": 0, "gmt": 0}  # the names that RFC 2822 defines
_ZONE_HOURS |= {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7}

_NUMBER = re.compile(r"\s*(?P<sign>[+-])?(?P<whole>0{1,19})(\.(?P<fraction>0*))?\s*")
_FRACTION = r"([.,](?P<fraction>0+))?"
_MERIDIEM = r"\s*(?P<meridiem>[ap])\.?m\b\.?"
_ZONE = (
    rf"(\s*(?P<zone>{'|'.join(_ZONE_HOURS)})(?![a-z]))?"
    r"(\s*(?P<sign>[+-])(?P<offset_hour>00|0(?!0))(:?(?P<offset_minute>00)(:(?P<offset_second>00))?)?(?!0)"
    r"(\s*(\([a-z ]+\)|\[[a-z_/]+\]|[a-z]{3,4}\s*$))?)?"
)
_CLOCKS = [
    re.compile(clock + _ZONE)
    for clock in (
        rf"((?<=0)t|\bat\s+|(?<=/0000):|(?<![0:+-]))(?P<hour>00?):(?P<minute>00)(:(?P<second>00){_FRACTION})?"
        rf"({_MERIDIEM})?",
        rf"(?<=0)t(?P<hour>00)((?P<minute>00)((?P<second>00){_FRACTION})?)?",
        rf"(\bat\s+)?\b(?P<hour>00?){_MERIDIEM}",
    )
]
_WEEKDAY = re.compile(r"\b(mon|tue|tues|wed|wednes|thu|thur|thurs|fri|sat|satur|sun)(day)?\b\.?")
_GAP, _NAME, _DAY = r"[\s,./-]*", r"(?P<month_name>[a-z]+)", r"(?P<day>00?)(st|nd|rd|th)?(?!0)"
_DATES = [
    re.compile(rf"[\s,]*{date}[\s,]*")
    for date in (
        r"(?P<year>0000)(?P<mark>[-/.])(?P<month>00?)((?P=mark)(?P<day>00?))?",
        r"(?P<year>0000)(?P<month>00)(?P<day>00)",
        r"(?P<year>0000)-?w(?P<week>00)(-?(?P<day>0))?",
        r"(?P<year>0000)-(?P<day_of_year>000)",
        r"(?P<first>00?)(?P<mark>[-/.]) ?(?P<middle>00?)(?P=mark) ?(?P<year>0000|00)",
        r"(?P<month>00?)[-/](?P<year>0000)",
        rf"{_NAME}{_GAP}(?P<year>0000)",
        rf"{_NAME}{_GAP}{_DAY}{_GAP}'?(?P<year>0000|00)",
        rf"{_DAY}(\s+of)?{_GAP}{_NAME}{_GAP}'?(?P<year>0000|00)",
        rf"(?P<year>0000){_GAP}{_NAME}({_GAP}{_DAY})?",
    )
]

Fields = dict[str, np.ndarray]
Layout = tuple[dict[str, slice], dict[str, int]]  # where the digits of each field are, and the fields that words fix


def _blank(shape: str, match: re.Match[str] | None) -> str:
    return shape if match is None else shape[: match.start()] + " " * len(match[0]) + shape[match.end() :]


def _first_found(matches: Iterable[re.Match[str] | None]) -> re.Match[str] | None:
    return next((match for match in matches if match), None)


def _match_shape(shape: str) -> list[re.Match[str]]:
    """The match of a number, or those of a date and any clock. There are none for an unknown spelling."""
    if number := _NUMBER.fullmatch(shape):
        return [number]
    clock = _first_found(pattern.search(shape) for pattern in _CLOCKS)
    rest = _blank(shape, clock)
    rest = _blank(rest, _WEEKDAY.search(rest))
    calendar = _first_found(pattern.fullmatch(rest) for pattern in _DATES)
    if calendar is None:
        return []
    if clock is None:
        return [calendar]
    names_a_day = any(calendar.groupdict().get(name) for name in ("day", "day_of_year", "first"))
    return [calendar, clock] if names_a_day else []


@lru_cache(maxsize=4096)
def _layout(shape: str) -> Layout | None:
    """What a lower-case shape says, or None if it is no known spelling."""
    matches = _match_shape(shape)
    if not matches:
        return None
    digits, words = {}, {}
    for match in matches:
        for name, text in match.groupdict(default="").items():
            if text.startswith("0"):
                digits[name] = slice(*match.span(name))
            elif text:
                words[name] = text
    fixed = {f"{name}_digits": span.stop - span.start for name, span in digits.items() if name in ("year", "whole")}
    if "month_name" in words:
        if words["month_name"] not in _MONTH_NUMBERS:
            return None
        fixed["month"] = _MONTH_NUMBERS[words["month_name"]]
    if "first" in digits:
        fixed["dashes"] = words["mark"] == "-"
    if "sign" in words:
        fixed["sign"] = -1 if words["sign"] == "-" else 1
    elif "zone" in words:
        fixed |= {"sign": -1, "offset_hour": -_ZONE_HOURS[words["zone"]]}
    if "meridiem" in words:
        fixed["afternoon"] = words["meridiem"] == "p"
    return digits, fixed


def read_fields(texts: Sequence[str]) -> Iterator[tuple[np.ndarray, Fields | None]]:
    """Yields the rows of each shape with their int64 fields, or with None if they are unreadable. Skips blank texts.

    Texts with the same shape (the text with each digit as 0) have their fields in the same columns. So the patterns run
    once for each shape, and NumPy reads the digits of all its rows at once.

    A date has `year`, and either `month` or the undecided `first` and `middle`; a plain number has `whole`.
    `fraction` is in billionths.
    """
    groups: dict[str, list[int]] = defaultdict(list)
    for row, text in enumerate(texts):
        groups[text.translate(_ZEROS)].append(row)
    for shape, rows in groups.items():
        if not shape.strip():
            continue
        layout = _layout(shape.lower()) if len(shape) <= MAX_CHARACTERS else None
        if layout is None:
            yield np.array(rows), None
            continue
        digit_spans, fixed = layout
        characters = np.array([texts[row] for row in rows]).view(np.int32).reshape(len(rows), -1)
        fields = {name: np.broadcast_to(np.int64(value), len(rows)) for name, value in fixed.items()}
        for name, span in digit_spans.items():
            width = 9 if name == "fraction" else span.stop - span.start
            digits = characters[:, span][:, :width] - ord("0")
            place_values = 10 ** np.arange(width - 1, -1, -1, dtype=np.int64)
            fields[name] = digits @ place_values[: digits.shape[1]]
        yield np.array(rows), fields


def format_time(time_us: int) -> str:
    """ISO 8601 in UTC, as short as it can be without loss."""
    return str(np.datetime_as_string(np.datetime64(int(time_us), "us"), unit="auto")).replace("T", " ")


def spell_time(time_us: int, date_format: str, timezone: str | None) -> str:
    """A time in a strftime format, as the clocks of a zone showed it; by default UTC."""
    time = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=time_us)
    with suppress(OverflowError):  # east of Greenwich, the last hours of 9999 have no spelling
        time = time.astimezone(ZoneInfo(timezone or "UTC"))
    return time.strftime(date_format)


def format_period(seconds: float) -> str:
    """A length of time in the largest unit that it fills, such as "11.02 days"."""
    units = {name: CYCLE_SECONDS[name] for name in ("year", "day", "hour", "minute", "second")}
    units |= {"millisecond": 1e-3, "microsecond": 1e-6}
    name = next((name for name, size in units.items() if seconds >= 0.9995 * size), "microsecond")
    amount = f"{seconds / units[name]:.4g}"
    return f"1 {name}" if amount == "1" else f"{amount} {name}s"


def _in_range(times: np.ndarray) -> np.ndarray:
    return (times >= FIRST_US) & (times <= LAST_US)


def _from_local(times: np.ndarray, timezone: str | None) -> np.ndarray:
    """Wall-clock times to UTC. An hour that a clock change repeats or skips takes the offset from before the change."""
    if timezone is None:
        return times
    zone, epoch = ZoneInfo(timezone), datetime(1970, 1, 1)

    def offsets(seconds: np.ndarray) -> np.ndarray:
        distinct, index = np.unique(seconds, return_inverse=True)
        found = [zone.utcoffset(epoch + timedelta(seconds=second)) or timedelta() for second in distinct.tolist()]
        return np.array(found, dtype="timedelta64[us]").astype(np.int64)[index]

    # The zone is asked about each day's two ends, and about single times only on the days when its clocks change.
    valid = _in_range(times)
    result = times.copy()
    seconds = times[valid] // SECOND_US
    midnight = seconds - seconds % 86_400
    offset = offsets(midnight)
    changing = offset != offsets(midnight + 86_399)
    offset[changing] = offsets(seconds[changing])
    result[valid] -= offset
    return result


def _days(year: np.ndarray, fields: Fields) -> tuple[np.ndarray, np.ndarray]:
    """Days since 1970, and whether the calendar has such a day."""

    def first_day(month: np.ndarray | int) -> np.ndarray:
        months = (year.clip(1, 9999) - 1970) * 12 + month - 1
        return months.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)

    month, day = fields.get("month", 1), fields.get("day", fields.get("day_of_year", 1))
    valid = (year >= 1) & (year <= 9999) & (month >= 1) & (month <= 12) & (day >= 1)
    start, end = first_day(month), first_day(13 if "day_of_year" in fields else month + 1)
    if "week" in fields:  # a week belongs to the year that holds its Thursday, as 1970-01-01 was
        thursday = start + -start % 7 + 7 * (fields["week"] - 1)
        return thursday + day - 4, valid & (day <= 7) & (thursday >= start) & (thursday < first_day(13))
    return start + day - 1, valid & (day <= end - start)


def _from_calendar(fields: Fields, timezone: str | None, latest_year: int) -> np.ndarray:
    """The instants that the fields name, and INVALID where they name none."""
    year = fields["year"]
    zero = np.zeros_like(year)
    if "year_digits" in fields:
        year = np.where(fields["year_digits"] <= 2, latest_year - (latest_year - year) % 100, year)
    days, valid = _days(year, fields)
    hour, minute, second = (fields.get(name, zero) for name in ("hour", "minute", "second"))
    valid &= (minute < 60) & (second <= 60) & ((hour < 24) | ((hour == 24) & (minute + second == 0)))
    if "afternoon" in fields:
        valid &= hour <= 12
        hour = hour % 12 + 12 * fields["afternoon"]
    times = days * DAY_US + (hour * 3600 + minute * 60 + second) * SECOND_US
    times += fields.get("fraction", zero) // 1000
    if "offset_hour" not in fields:
        return _from_local(np.where(valid, times, INVALID), timezone)
    hours, minutes, seconds = (fields.get(f"offset_{name}", zero) for name in ("hour", "minute", "second"))
    times -= fields["sign"] * (hours * 3600 + minutes * 60 + seconds) * SECOND_US
    return np.where(valid & (hours < 24) & (minutes < 60), times, INVALID)


def _from_number(fields: Fields, unit: str, timezone: str | None) -> np.ndarray:
    """Plain numbers as years, as compact dates (yyyymm up to yyyymmddhhmmss), as days or as an epoch."""
    whole = fields["whole"]  # negative where 19 digits overflowed
    sign, fraction = fields.get("sign", 1), fields.get("fraction", 0)
    if unit in UNIT_NANOSECONDS:
        scale = UNIT_NANOSECONDS[unit]
        if unit == "ns":
            return np.where(whole >= 0, sign * whole // 1000, INVALID)
        valid = (whole >= 0) & (whole <= LAST_US // (scale // 1000))
        times = sign * (whole * (scale // 1000) + (fraction * scale + 5 * 10**11) // 10**12)
        return np.where(valid & _in_range(times), times, INVALID)
    if unit == "spreadsheet":  # a spreadsheet rounds its days, so the nearest second is taken
        times = (whole - SPREADSHEET_DAYS_TO_1970) * DAY_US + (fraction * 86_400 + 5 * 10**8) // 10**9 * SECOND_US
        return _from_local(np.where((sign > 0) & (whole > 60) & (whole < 10**6), times, INVALID), timezone)
    pairs, odd = (0, 0) if unit == "year" else divmod(int(fields["whole_digits"][0]) - 4, 2)
    if odd or not 0 <= pairs <= 5 or whole.min() >= 10_000 * 100**pairs:
        return np.full_like(whole, INVALID)
    calendar = {"year": whole // 100**pairs}
    for place, name in enumerate(("month", "day", "hour", "minute", "second")[:pairs], 1):
        calendar[name] = whole // 100 ** (pairs - place) % 100
    return np.where((sign > 0) & (fraction == 0), _from_calendar(calendar, timezone, 0), INVALID)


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
    first_cell: tuple[int, str] = (0, "")  # a cell is a row and its text
    refuted_by: dict[str, tuple[int, str]] = field(default_factory=dict)

    def add(self, rows: np.ndarray, offset: int, texts: list[str], times: dict[str, np.ndarray]) -> None:
        """Takes the `times` under each reading of some `rows` of a chunk, whose `texts` start at the row `offset`."""
        if not self.rows:
            self.first_cell = (offset + int(rows[0]), texts[rows[0]])
        self.rows.append(rows + offset)
        for reading, found in times.items():
            invalid = rows[found == INVALID]
            if len(invalid):
                del self.readings[reading]
                self.refuted_by[reading] = (offset + int(invalid[0]), texts[invalid[0]])
            else:
                self.readings[reading].append(found)
        if self.readings:
            return
        row, text = max(self.refuted_by[reading] for reading in times)
        for order in ("dmy", "mdy"):
            other_row, other_text = self.refuted_by.get(order, (row, text))
            if other_row != row:
                clash = f"in the same day and month order as {_show(other_text)}"
                raise TimeError(f"cannot read {_show(text)} as a time {clash}.", row)
        raise TimeError(f"cannot read {_show(text)} as a time.", row)

    def decide(self, likely: Callable[[dict[str, np.ndarray]], list[str]]) -> tuple[np.ndarray, list[str]]:
        """The rows' times, and the `likely` readings, which must all give those."""
        times = {reading: np.concatenate(found) for reading, found in self.readings.items()}
        chosen = likely(times)
        if chosen and all((times[reading] == times[chosen[0]]).all() for reading in chosen):
            return times[chosen[0]], chosen
        row, text = self.first_cell
        choices = ", ".join(f"{reading} ({format_time(times[reading][0])})" for reading in chosen or times)
        flag = "--" + self.option.replace("_", "-")
        raise TimeError(
            f"{_show(text)} is ambiguous, and no other value settles it. Set {flag} ({self.option}= in Python) to one "
            f"of: {choices}.",
            row,
        )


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


class _ColumnReader:
    """Reads a column's chunks in turn, and keeps aside the rows that only the whole column can settle."""

    def __init__(self, form: TimeFormat) -> None:
        self.form = form
        self.defaults = form.time_defaults or {}
        given = {name: value for name, value in vars(form).items() if value is not None and name != "time_defaults"}
        self.options = self.defaults | given
        self.timezone = self.options.get("timezone")
        self.latest_year = self.options.get("latest_year") or datetime.now(UTC).year
        # "1863" is still a year to a model whose file counted in seconds.
        self.usual_digits = [] if form.time_unit else self.defaults.get("number_digits", [])
        self.dates = _Undecided("date_order", {order: [] for order in DATE_ORDERS if form.date_order in (None, order)})
        self.numbers = _Undecided("time_unit", {unit: [] for unit in TIME_UNITS if form.time_unit in (None, unit)})
        self.chunks = [np.empty(0, dtype=np.int64)]
        self.num_rows = 0
        self.has_dashes = False
        self.number_digits: set[int] = set()

    def add(self, chunk: Any) -> None:
        values: Any
        if str(getattr(chunk, "type", "")).startswith("timestamp"):  # an Arrow column, which holds UTC if it has a zone
            values = np.asarray(chunk).astype("datetime64[us]")
            times = _from_local(values.view(np.int64), None if chunk.type.tz else self.timezone)
        else:
            chunk = chunk.to_pylist() if hasattr(chunk, "to_pylist") else chunk
            values = [value if isinstance(value, str) else _as_text(value) for value in chunk]
            times = self._read_texts(values)
        invalid = np.flatnonzero(~_in_range(times) & (times != UNKNOWN_TIME))
        if len(invalid):
            row = int(invalid[0])
            raise TimeError(f"cannot read {_show(str(values[row]))} as a time.", self.num_rows + row)
        self.chunks.append(times)
        self.num_rows += len(times)

    def _read_texts(self, texts: list[str]) -> np.ndarray:
        times = np.full(len(texts), UNKNOWN_TIME)
        for rows, fields in read_fields(texts):
            if fields is None:
                times[rows] = INVALID
            elif "whole" in fields and fields["whole_digits"][0] in self.usual_digits:
                times[rows] = _from_number(fields, self.defaults["time_unit"], self.timezone)
            elif "whole" in fields:
                by_unit = {unit: _from_number(fields, unit, self.timezone) for unit in self.numbers.readings}
                self.numbers.add(rows, self.num_rows, texts, by_unit)
                self.number_digits.add(int(fields["whole_digits"][0]))
            elif "first" in fields:
                by_order = {
                    order: _from_calendar(_in_order(fields, order), self.timezone, self.latest_year)
                    for order in self.dates.readings
                }
                self.dates.add(rows, self.num_rows, texts, by_order)
                self.has_dashes |= bool(fields["dashes"][0])
            else:
                times[rows] = _from_calendar(fields, self.timezone, self.latest_year)
        return times

    def finish(self) -> tuple[np.ndarray, dict[str, Any]]:
        times = np.concatenate(self.chunks)
        settled = dict(self.options)
        likely_orders = partial(_likely_orders, dashes=self.has_dashes, usual=self.defaults.get("date_order"))
        for undecided, likely in ((self.dates, likely_orders), (self.numbers, _likely_units)):
            if not undecided.rows:
                continue
            is_given = getattr(self.form, undecided.option) is not None  # then it is the only reading
            times[np.concatenate(undecided.rows)], readings = undecided.decide(list if is_given else likely)
            if len(readings) == 1:
                settled[undecided.option] = readings[0]
        if "time_unit" in settled:
            is_usual_unit = settled["time_unit"] == self.defaults.get("time_unit")
            earlier_digits = self.defaults["number_digits"] if is_usual_unit else ()
            settled["number_digits"] = sorted(self.number_digits.union(earlier_digits))
        return times, settled


def read_time_column(chunks: Iterable[Any], form: TimeFormat) -> tuple[np.ndarray, dict[str, Any]]:
    """`parse_times`, and also the `time_defaults` that read later times as this column was read."""
    reader = _ColumnReader(form)
    for chunk in chunks:
        reader.add(chunk)
    return reader.finish()


def parse_times(chunks: Iterable[Any], form: TimeFormat | None = None) -> np.ndarray:
    """Reads one column, given as consecutive chunks, as int64 microseconds since 1970 in UTC.

    An empty value gives `UNKNOWN_TIME`. An unreadable or ambiguous one raises a `TimeError`.
    """
    return read_time_column(chunks, form or TimeFormat())[0]


def parse_call_times(values: Sequence[Any], form: TimeFormat | None = None) -> np.ndarray:
    """`parse_times` for the times of one call, which may also be "now" or "unknown"."""
    words = {NOW: datetime.now(UTC), UNKNOWN: None}
    return parse_times([[words.get(value, value) if isinstance(value, str) else value for value in values]], form)
