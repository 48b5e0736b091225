import time
from datetime import UTC, date, datetime, timedelta, timezone
from email.utils import format_datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import us

from hf_timestamp import UNKNOWN_TIME
from hf_timestamp.modeling.time_parsing import TimeError, TimeFormat, parse_times

EPOCH, MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
EAST, WEST = timezone(timedelta(hours=5, minutes=30)), timezone(timedelta(hours=-8))


def read(*values, **options):
    return parse_times([list(values)], TimeFormat(**options)).tolist()


def micro(instant):
    return (instant - EPOCH) // MICROSECOND


def pattern(text, zone=UTC):
    return lambda instant: instant.astimezone(zone).strftime(text)


# The finest field that each spelling keeps, how to write it, and the option that it needs when a value stands alone.
SPELLINGS = {
    "iso": ("us", lambda t: t.replace(tzinfo=None).isoformat(), {}),
    "iso-z": ("us", pattern("%Y-%m-%dT%H:%M:%S.%fZ"), {}),
    "iso-nanoseconds": ("us", pattern("%Y-%m-%d %H:%M:%S.%f999+00"), {}),
    "iso-offset": ("us", lambda t: t.astimezone(EAST).isoformat(), {}),
    "iso-basic": ("s", pattern("%Y%m%dT%H%M%S%z", WEST), {}),
    "iso-date": ("D", pattern("%Y-%m-%d"), {}),
    "iso-week": ("D", pattern("%G-W%V-%u"), {}),
    "iso-ordinal": ("s", pattern("%Y-%jT%H:%M:%SZ"), {}),
    "git": ("s", pattern("%Y-%m-%d %H:%M:%S %z", WEST), {}),
    "rfc2822": ("s", lambda t: format_datetime(t.astimezone(WEST)), {}),
    "rfc2822-gmt": ("s", lambda t: format_datetime(t, usegmt=True), {}),
    "rfc2822-name": ("s", pattern("%a, %d %b %Y %H:%M:%S PST", WEST), {}),
    "twitter": ("s", pattern("%a %b %d %H:%M:%S %z %Y", EAST), {}),
    "ctime": ("s", lambda t: t.ctime(), {}),
    "web-log": ("s", pattern("%d/%b/%Y:%H:%M:%S %z", EAST), {}),
    "clock-first": ("s", pattern("%H:%M:%S %d %b %Y"), {}),
    "long": ("m", lambda t: f"{t:%A, %B} {t.day}, {t.year} at {t:%I:%M %p}", {}),
    "day-name": ("D", lambda t: f"{t.day} {t:%B %Y}".upper(), {}),
    "month-first": ("s", lambda t: f"{t.month}/{t.day}/{t:%Y %I:%M:%S %p}", {"date_order": "mdy"}),
    "day-first": ("m", pattern("%d/%m/%Y %H:%M"), {"date_order": "dmy"}),
    "dots": ("D", pattern("%d.%m.%Y"), {"date_order": "dmy"}),
    "year-first": ("D", pattern("%Y/%m/%d"), {}),
    "year-month": ("M", pattern("%Y-%m"), {}),
    "month-year": ("M", pattern("%B %Y"), {}),
    "year": ("Y", lambda t: t.year, {}),
    "year-text": ("Y", pattern("%Y"), {}),
    "seconds": ("s", lambda t: micro(t) // 10**6, {"time_unit": "s"}),
    "seconds-text": (
        "us",
        lambda t: f"{'-' * (t < EPOCH)}{abs(micro(t)) // 10**6}.{abs(micro(t)) % 10**6:06}",
        {"time_unit": "s"},
    ),
    "seconds-float": ("ms", lambda t: micro(t) / 10**6, {"time_unit": "s"}),
    "milliseconds": ("ms", lambda t: str(micro(t) // 1000), {"time_unit": "ms"}),
    "microseconds": ("us", micro, {"time_unit": "us"}),
    "nanoseconds": ("us", lambda t: micro(t) * 1000 + 1, {"time_unit": "ns"}),
    "datetime": ("us", lambda t: t.astimezone(ZoneInfo("America/New_York")), {}),
    "date": ("D", lambda t: t.date(), {}),
    "numpy": ("us", lambda t: np.datetime64(micro(t), "us"), {}),
    "pandas": ("us", lambda t: pd.Timestamp(t.astimezone(EAST)), {}),
    "arrow": ("us", lambda t: pa.scalar(t, pa.timestamp("us", "Asia/Tokyo")), {}),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_any_instant_in_any_spelling_reads_back_exactly(name):
    unit, spell, option = SPELLINGS[name]
    first, last = ("1680", "2260") if name == "nanoseconds" else ("1565", "2500")
    drawn = np.random.default_rng(0).integers(us(first), us(last), 500).view("datetime64[us]")
    expected = drawn.astype(f"datetime64[{unit}]").astype("datetime64[us]").astype(np.int64).tolist()
    values = [spell(EPOCH + value * MICROSECOND) for value in expected]
    assert read(*values) == expected
    assert parse_times([values[:3], values[3:]]).tolist() == expected
    assert [read(value, **option)[0] for value in values[:40]] == expected[:40]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("Wed Jun 08 17:57:33 +0000 2016", "2016-06-08T17:57:33"),
        ("Wed Jun 08 2016 19:57:33 GMT+0200 (Central European Summer Time)", "2016-06-08T17:57:33"),
        ("2016-06-08 17:57:33 +0000 UTC", "2016-06-08T17:57:33"),
        ("March 3rd, 1865", "1865-03-03"),
        ("4th of July 1776", "1776-07-04"),
        ("Sept. 1, 1939 5 pm", "1939-09-01T17"),
        ("1/13/2020 12:30 AM", "2020-01-13T00:30"),
        ("14-Aug-10", "2010-08-14"),
        ("14/08/10", "2010-08-14"),
        ("05/05/2020", "2020-05-05"),
        (" 2020-01-31\u00a0", "2020-01-31"),
        ("2016-12-31T23:59:60Z", "2017-01-01"),
        (1565, "1565"),
        (1565.0, "1565"),
        (1_600_000_000, "2020-09-13T12:26:40"),
        ("1600000000000", "2020-09-13T12:26:40"),
        (1.6e18, "2020-09-13T12:26:40"),
        (torch.tensor(1_600_000_000_000_000), "2020-09-13T12:26:40"),
        (date(1863, 12, 8), "1863-12-08"),
        (pd.Period("2020-03"), "2020-03"),
    ],
)
def test_single_values(value, expected):
    assert read(value) == [us(expected)]


def test_empty_values_are_unknown():
    assert (
        read(None, "", "  ", float("nan"), pd.NaT, pd.NA, np.datetime64("NaT", "s"), pa.scalar(None))
        == [UNKNOWN_TIME] * 8
    )


@pytest.mark.parametrize(
    "value",
    [
        "soon",
        "2020-01-01 10:00 CET",
        "2020-01-01 10:00 (UTC+2)",
        "2020-02-30",
        "2020-13-01",
        "2020-01-01 25:00",
        "13/13/2020",
        "12:30",
        "Jan 5",
        "Smarch 1, 2020",
    ]
    + ["2020-01-01 10:00 BST", "2020-01-01 13:00 PM", "2020-W54-1", "2021-366", "9" * 30, "x" * 10_000, True, 1e300],
    ids=lambda value: str(value)[:24],
)
def test_an_unreadable_value_is_refused_with_its_row(value):
    with pytest.raises(TimeError, match="cannot read") as caught:
        parse_times([["2020-01-01"], ["2020-01-02", value]])
    assert caught.value.row == 2


def test_one_late_row_settles_the_order_for_the_whole_column():
    assert parse_times([["01/02/2020"], ["13/02/2020"]])[0] == us("2020-02-01")
    assert parse_times([["01/02/2020"], ["02/13/2020"]])[0] == us("2020-01-02")
    with pytest.raises(TimeError, match="'02/13/2020'.*same day and month order as '13/02/2020'"):
        read("13/02/2020", "02/13/2020")
    with pytest.raises(TimeError, match="'02/13/2020'"):
        read("02/13/2020", date_order="dmy")


@pytest.mark.parametrize(
    ("values", "option", "expected"),
    [
        (["01/02/2020", "03/04/2020"], {"date_order": "dmy"}, "2020-02-01"),
        (["20/01/31", "20/02/01", "20/02/14"], {"date_order": "ymd"}, "2020-01-31"),
        (["20-01-31"], {"date_order": "ymd"}, "2020-01-31"),
        ([20200131], {"time_unit": "yyyymmdd"}, "2020-01-31"),
        (["202001311230"], {"time_unit": "yyyymmdd"}, "2020-01-31T12:30"),
        ([800], {"time_unit": "year"}, "0800"),
        ([86_400_000], {"time_unit": "ms"}, "1970-01-02"),
        ([43_861.427083], {"time_unit": "spreadsheet"}, "2020-01-31T10:15"),
        ([1_600_000_000_000, 1_600_000_000], {"time_unit": "ms"}, "2020-09-13T12:26:40"),
        ([1_600_000_000, 2020], {"time_unit": "s"}, "2020-09-13T12:26:40"),
    ],
)
def test_what_stays_ambiguous_names_the_option_that_settles_it(values, option, expected):
    with pytest.raises(TimeError, match="ambiguous.*--" + next(iter(option)).replace("_", "-")):
        read(*values)
    assert read(*values, **option)[0] == us(expected)


def test_a_two_digit_year_is_never_in_the_future():
    year = datetime.now(UTC).year
    assert read(f"1/13/{year % 100:02}", f"6/17/{(year + 1) % 100:02}") == [
        us(f"{year}-01-13"),
        us(f"{year - 99}-06-17"),
    ]
    assert read("6/17/47", latest_year=2050) == [us("2047-06-17")]


def test_times_with_no_zone_are_utc_on_any_machine(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "America/New_York")
        time.tzset()
        found = read("2020-07-01 12:00", datetime(2020, 7, 1, 12))
    time.tzset()
    assert found == [us("2020-07-01T12")] * 2


def test_a_timezone_applies_only_to_times_that_name_none():
    zone = ZoneInfo("Europe/Paris")
    local = [datetime(2021, 3, 27) + timedelta(minutes=37 * step) for step in range(9000)]
    expected = [micro(value.replace(tzinfo=zone)) for value in local]
    assert read(*map(str, local), timezone=zone.key) == expected
    assert parse_times([pa.array(local)], TimeFormat(zone.key)).tolist() == expected
    assert read("2020-09-13T12:26:40Z", 1_600_000_000, timezone=zone.key) == [1_600_000_000 * 10**6] * 2
    with pytest.raises(ValueError, match="IANA"):
        read("2020", timezone="Paris")
