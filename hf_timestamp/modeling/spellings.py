"""The ways in which people write a time, read as numeric fields.

Texts with the same shape (the text with each digit as 0) have their fields in the same columns. So the patterns run
once for each shape, and NumPy reads the digits of all its rows at once.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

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


@lru_cache(maxsize=4096)
def _layout(shape: str) -> Layout | None:
    """What a lower-case shape says, or None if it is no known spelling."""
    matches = [_NUMBER.fullmatch(shape)]
    if matches[0] is None:
        clock = next(filter(None, (pattern.search(shape) for pattern in _CLOCKS)), None)
        rest = _blank(shape, clock)
        rest = _blank(rest, _WEEKDAY.search(rest))
        date = next(filter(None, (pattern.fullmatch(rest) for pattern in _DATES)), None)
        if date is None or (clock and not any(map(date.groupdict().get, ("day", "day_of_year", "first")))):
            return None
        matches = [date, clock]
    found = [(name, text, m) for m in matches if m for name, text in m.groupdict().items() if text]
    digits = {name: slice(*match.span(name)) for name, text, match in found if text[0] == "0"}
    words = {name: text for name, text, _ in found if text[0] != "0"}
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
        characters = np.array([texts[row] for row in rows]).view(np.int32).reshape(len(rows), -1)
        fields = {name: np.broadcast_to(np.int64(value), len(rows)) for name, value in layout[1].items()}
        for name, span in layout[0].items():
            width = 9 if name == "fraction" else span.stop - span.start
            digits = characters[:, span][:, :width] - ord("0")
            fields[name] = digits @ 10 ** np.arange(width - 1, -1, -1, dtype=np.int64)[: digits.shape[1]]
        yield np.array(rows), fields
