"""The spellings of times, to numeric fields."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import lru_cache

import numpy as np

MAX_CHARACTERS = 160
CALENDAR_FIELDS = ("year", "month", "day", "hour", "minute", "second")
_ZEROS = str.maketrans("123456789", "0" * 9)
_MONTHS = "january february march april may june july august september october november december".split()
_MONTH_NUMBERS = {name: n for n, month in enumerate(_MONTHS, 1) for name in (month, month[:3])} | {"sept": 9}
# How databases, data frames and spreadsheets print a missing time.
_NO_TIME = re.compile(
    r"\s*(null|none|nil|undefined|nat|nan|na|#?n/a|<na>|\\n|0+[-/.]0+[-/.]0+([ t]0[0:.+z ]*)?)?\s*", re.I
)

_NUMBER = re.compile(r"\s*(?P<sign>[+-])?(?P<whole>0{1,19})(\.(?P<fraction>0*))?\s*")
_FRACTION = r"([.,](?P<fraction>0+))?"
_MERIDIEM = r"\s*(?P<meridiem>[ap])(\.\s?)?m\b\.?"
_NOT_ZONES = "|".join([*_MONTH_NUMBERS, "mon|tues?|wed|thu|thurs?|fri|sat|sun|am|pm|at|on|of"])
_ZONE = (
    rf"(\s*(?!({_NOT_ZONES})(?![a-z]))(?P<zone>[a-z]{{1,5}})(?![a-z]))?"
    r"(\s*(?P<sign>[+-])(?P<offset_hour>00|0(?!0))(:?(?P<offset_minute>00)(:(?P<offset_second>00))?)?(?!0)"
    r"(\s*(\[[a-z_/]+\]|[a-z]{3,5}\s*$))?)?"
    r"(?(sign)(\s*\(.*\))?|(?(zone)(\s*\([^0]*\))?))"  # a comment only repeats the zone
)
_ZONE_AFTER_YEAR = re.compile(rf"(?<=0000)(?=\s+[a-z+-]){_ZONE}\s*$")  # as git prints it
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
        r"(?P<first>00?)(?P<mark> )(?P<middle>00?),? (?P<year>0000)",
        r"(?P<month>00?)[-/](?P<year>0000)",
        rf"{_NAME}{_GAP}(?P<year>0000)",
        rf"{_NAME}{_GAP}{_DAY}{_GAP}'?(?P<year>0000|00)",
        rf"{_DAY}(\s+of)?{_GAP}{_NAME}{_GAP}'?(?P<year>0000|00)",
        rf"(?P<year>0000){_GAP}{_NAME}({_GAP}{_DAY})?",
    )
]

Fields = dict[str, np.ndarray]
Layout = tuple[dict[str, slice], dict[str, int]]  # where the digits of each field are, and the fields that words fix


def is_no_time(text: str) -> bool:
    """Whether a text is blank, or says that there is no time."""
    return _NO_TIME.fullmatch(text) is not None


def zone_code(abbreviation: str) -> int:
    """A zone's abbreviation as a number, which a field can hold."""
    return int(abbreviation, 36)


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
    late_zone = None
    if clock is not None and not clock["zone"] and not clock["sign"]:
        late_zone = _ZONE_AFTER_YEAR.search(rest, clock.end())
    rest = _blank(rest, late_zone)
    rest = _blank(rest, _WEEKDAY.search(rest))
    calendar = _first_found(pattern.fullmatch(rest) for pattern in _DATES)
    if calendar is None:
        return []
    if clock is None:
        return [calendar]
    names_a_day = any(calendar.groupdict().get(name) for name in ("day", "day_of_year", "first"))
    return [match for match in (calendar, clock, late_zone) if match] if names_a_day else []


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
        fixed["zone"] = zone_code(words["zone"])
    if "meridiem" in words:
        fixed["afternoon"] = words["meridiem"] == "p"
    return digits, fixed


def read_fields(texts: Sequence[str]) -> Iterator[tuple[np.ndarray, Fields | None]]:
    """Yields the rows of each shape with their int64 fields, or with None if they are unreadable. Skips "no time".

    Texts with the same shape (the text with each digit as 0) have their fields in the same columns. So the patterns run
    once for each shape, and NumPy reads the digits of all its rows at once.

    A date has `year`, and either `month` or the undecided `first` and `middle`; a plain number has `whole`.
    `fraction` is in billionths.
    """
    groups: dict[str, list[int]] = defaultdict(list)
    for row, text in enumerate(texts):
        shape = text.translate(_ZEROS)
        if shape != text or not is_no_time(text):
            groups[shape].append(row)
    for shape, rows in groups.items():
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


def _strptime(text: str, pattern: str) -> tuple[datetime, str] | None:
    """The time, and any word that stands for %Z, which strptime would refuse or ignore."""
    zones = re.findall(r"(?<![A-Za-z])[A-Za-z]{1,5}(?![A-Za-z])", text) if "%Z" in pattern else [""]
    for zone in zones:
        with suppress(ValueError):
            return datetime.strptime(text.strip(), pattern.replace("%Z", zone)), zone
    return None


def read_pattern(texts: Sequence[str], pattern: str) -> Iterator[tuple[np.ndarray, Fields | None]]:
    """As `read_fields`, by a strptime pattern."""
    parsed = {text: _strptime(text, pattern) for text in set(texts) if not is_no_time(text)}
    groups: dict[tuple[timedelta | None, str] | None, list[int]] = defaultdict(list)
    for row, text in enumerate(texts):
        if text in parsed:
            found = parsed[text]
            groups[found and (found[0].utcoffset(), found[1])].append(row)
    for key, rows in groups.items():
        if key is None:
            yield np.array(rows), None
            continue
        offset, zone = key
        times = [found[0] for row in rows if (found := parsed[texts[row]])]
        fields = {name: np.array([getattr(time, name) for time in times]) for name in CALENDAR_FIELDS}
        fields["fraction"] = 1000 * np.array([time.microsecond for time in times])
        fixed = {"year_digits": 2} if "%y" in pattern else {}
        if offset is not None:
            minutes, seconds = divmod(int(abs(offset).total_seconds()), 60)
            fixed |= {"offset_hour": minutes // 60, "offset_minute": minutes % 60, "offset_second": seconds}
            fixed["sign"] = -1 if offset < timedelta() else 1
        elif zone:
            fixed["zone"] = zone_code(zone)
        yield np.array(rows), fields | {name: np.full(len(rows), value) for name, value in fixed.items()}
