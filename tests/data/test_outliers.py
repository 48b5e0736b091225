"""Placeholder times and real lone ones."""

import numpy as np
import pandas as pd
import pytest
from helpers import planted, us

from hf_timestamp import UNKNOWN_TIME, add_timestamps, count_wording, date_text, extend_timestamps, load_corpus
from hf_timestamp.data.outliers import usual_range
from hf_timestamp.data.store import corpus_times

DAY_US = 86_400 * 10**6
PLACEHOLDERS = ["1970-01-01", "1900-01-01", "9999-12-31", "9999-12-31 23:59:59"]


def corpus_with(extra_times):
    frame = planted(11)
    texts = [*(frame.text + frame.timestamp.dt.strftime(" %W%W")), *["odd"] * len(extra_times)]
    return load_corpus(pd.DataFrame({"text": texts, "time": [*frame.timestamp.astype(str), *extra_times]}))


@pytest.mark.parametrize("extra", [*([time] for time in PLACEHOLDERS), ["1987-03-04"], ["1850", "2031-05-06", "2044"]])
def test_a_far_time_changes_neither_the_range_nor_the_cycles_nor_the_dating(backbone, extra):
    found = []
    for corpus in (corpus_with([]), corpus_with(extra)):
        model, processor = add_timestamps(backbone(), corpus=corpus)
        best = date_text(model, processor, "abc XYZ 3030", wording=count_wording(corpus, processor)).best
        found.append((model.config.time_range_us, model.config.found_cycles_seconds, best))
    assert found[1][0] == found[0][0] and found[1][1][0] == pytest.approx(11 * 86_400, rel=0.01)
    assert abs(found[1][2] - found[0][2]) < pd.Timedelta(days=1)


@pytest.mark.parametrize("time", PLACEHOLDERS)
def test_placeholders_are_unknown_times_however_many_there_are(time, caplog):
    assert (corpus_times(corpus_with([time] * 300)) == UNKNOWN_TIME).sum() == 300
    assert "300 of 1,800 times are placeholders" in caplog.text


@pytest.mark.parametrize("years", [range(1900, 2000), range(1970, 2000), [1900, 1950, 1960] * 20, [1900, 2000] * 30])
def test_such_a_date_is_real_beside_its_neighbours(years):
    assert UNKNOWN_TIME not in corpus_times(load_corpus(pd.DataFrame({"text": "a", "time": list(years)})))


def test_a_thin_start_and_a_later_batch_stay_in_the_range():
    rng = np.random.default_rng(0)
    days = np.concatenate([rng.integers(0, 5000, 100), rng.integers(5000, 8000, 10_000), 12_000 + np.arange(80)])
    assert usual_range(days * DAY_US) == (days.min() * DAY_US, days.max() * DAY_US)


def test_a_far_time_does_not_stretch_a_range_that_grows(convert):
    model, processor = convert()
    extend_timestamps(model, processor, corpus_with(["2150-03-04"]))
    assert us("2021") < model.config.time_range_us[1] < us("2022")
