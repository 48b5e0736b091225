"""Calendar arithmetic on int64 arrays: fields and numbers to microseconds since 1970."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np

from .clock import CYCLE_SECONDS, DAY_US, SECOND_US, UNKNOWN_TIME
from .spellings import Fields

INVALID = UNKNOWN_TIME + 1
FIRST_US, LAST_US = (
    int(np.datetime64(day, "us").astype(np.int64)) for day in ("0001-01-02", "9999-12-31T23:59:59.999999")
)
UNIT_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def format_time(time_us: int) -> str:
    """ISO 8601 in UTC, as short as it can be without loss."""
    return str(np.datetime_as_string(np.datetime64(int(time_us), "us"), unit="auto")).replace("T", " ")


def format_period(seconds: float) -> str:
    """A length of time in the largest unit that it fills, such as "11.02 days"."""
    units = {name: CYCLE_SECONDS[name] for name in ("year", "day", "hour", "minute", "second")}
    units |= {"millisecond": 1e-3, "microsecond": 1e-6}
    name = next((name for name, size in units.items() if seconds >= 0.9995 * size), "microsecond")
    amount = f"{seconds / units[name]:.4g}"
    return f"{amount} {name}{'s' * (amount != '1')}"


def in_range(times: np.ndarray) -> np.ndarray:
    return (times >= FIRST_US) & (times <= LAST_US)


def from_local(times: np.ndarray, timezone: str | None) -> np.ndarray:
    """Wall-clock times to UTC. An hour that a clock change repeats or skips takes the offset from before the change."""
    if timezone is None:
        return times
    zone, epoch = ZoneInfo(timezone), datetime(1970, 1, 1)

    def offsets(seconds: np.ndarray) -> np.ndarray:
        distinct, index = np.unique(seconds, return_inverse=True)
        found = [zone.utcoffset(epoch + timedelta(seconds=second)) or timedelta() for second in distinct.tolist()]
        return np.array(found, dtype="timedelta64[us]").astype(np.int64)[index]

    # The zone is asked about each day's two ends, and about single times only on the days when its clocks change.
    valid, result = in_range(times), times.copy()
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


def from_calendar(fields: Fields, timezone: str | None, latest_year: int) -> np.ndarray:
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
        return from_local(np.where(valid, times, INVALID), timezone)
    hours, minutes, seconds = (fields.get(f"offset_{name}", zero) for name in ("hour", "minute", "second"))
    times -= fields["sign"] * (hours * 3600 + minutes * 60 + seconds) * SECOND_US
    return np.where(valid & (hours < 24) & (minutes < 60), times, INVALID)


def from_number(fields: Fields, unit: str, timezone: str | None) -> np.ndarray:
    """Plain numbers as years, as compact dates (yyyymm up to yyyymmddhhmmss), as days or as an epoch."""
    whole = fields["whole"]  # negative where 19 digits overflowed
    sign, fraction = fields.get("sign", 1), fields.get("fraction", 0)
    if unit in UNIT_NANOSECONDS:
        scale = UNIT_NANOSECONDS[unit]
        if unit == "ns":
            return np.where(whole >= 0, sign * whole // 1000, INVALID)
        valid = (whole >= 0) & (whole <= LAST_US // (scale // 1000))
        times = sign * (whole * (scale // 1000) + (fraction * scale + 5 * 10**11) // 10**12)
        return np.where(valid & in_range(times), times, INVALID)
    if unit == "spreadsheet":  # days since 1899-12-30, which spreadsheets round, so the nearest second is taken
        times = (whole - 25_569) * DAY_US + (fraction * 86_400 + 5 * 10**8) // 10**9 * SECOND_US
        return from_local(np.where((sign > 0) & (whole > 60) & (whole < 10**6), times, INVALID), timezone)
    pairs, odd = (0, 0) if unit == "year" else divmod(int(fields["whole_digits"][0]) - 4, 2)
    if odd or not 0 <= pairs <= 5 or whole.min() >= 10_000 * 100**pairs:
        return np.full_like(whole, INVALID)
    calendar = {"year": whole // 100**pairs}
    for place, name in enumerate(("month", "day", "hour", "minute", "second")[:pairs], 1):
        calendar[name] = whole // 100 ** (pairs - place) % 100
    return np.where((sign > 0) & (fraction == 0), from_calendar(calendar, timezone, 0), INVALID)
