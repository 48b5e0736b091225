import json

import numpy as np
import pytest
from helpers import byte_tokenizer, planted, wave

from hf_timestamp import TimestampProcessor, add_timestamps, find_periods, load_corpus
from hf_timestamp.cli.main import main
from hf_timestamp.conversion.corpus_statistics import wording_signals

DAY_US = 86_400 * 10**6


def irregular(rng):
    return np.sort(rng.random(2000)) * 1460


def daily(rng):
    return np.arange(1000.0)


def office_hours(rng):
    return np.sort(rng.choice([day for day in range(1460) if day % 7 < 5], 3000) + rng.normal(0.5, 0.06, 3000))


def monthly(rng):
    return np.arange("1990-01", "2020-01", dtype="datetime64[M]").astype("datetime64[D]").astype(float)


def found_days(days, signal):
    return [seconds / 86_400 for seconds in find_periods((days * DAY_US).astype(np.int64), signal)]


def walk(rng, days):
    return np.cumsum(rng.standard_normal(len(days)) * np.sqrt(np.diff(days, prepend=days[0])))


DECOYS = {
    "noise": lambda rng, days: rng.standard_normal(len(days)),
    "outliers": lambda rng, days: rng.standard_cauchy(len(days)),
    "line": lambda rng, days: days,
    "constant": lambda rng, days: np.ones(len(days)),
    "growth": lambda rng, days: np.exp(7 * days / days[-1]) + rng.standard_normal(len(days)),
    "step": lambda rng, days: (days > rng.choice(days)) + 0.1 * rng.standard_normal(len(days)),
    "walk": walk,
    "wander": lambda rng, days: np.cumsum(walk(rng, days)),
    "shared walk": lambda rng, days: (
        np.outer(walk(rng, days) / 30, rng.standard_normal(8)) + rng.standard_normal((len(days), 8))
    ),
}


@pytest.mark.parametrize("sampling", [irregular, daily, office_hours, monthly])
@pytest.mark.parametrize("decoy", DECOYS)
def test_noise_drift_and_the_sampling_rhythm_are_no_cycle(sampling, decoy):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        days = sampling(rng)
        assert found_days(days, DECOYS[decoy](rng, days)) == []


@pytest.mark.parametrize(
    ("sampling", "period"),
    [(irregular, p) for p in (0.25, 11, 400)]
    + [(daily, 2.5), (daily, 300), (office_hours, 1), (office_hours, 11), (monthly, 365.25)],
)
def test_a_cycle_is_found_under_noise_and_a_trend_without_its_aliases(sampling, period):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        days = sampling(rng)
        signal = wave(days, period) + 3 * days / days[-1] + 0.3 * rng.standard_normal(len(days))
        assert found_days(days, signal) == pytest.approx([period], rel=0.01)


@pytest.mark.parametrize("range_us", [10**6, 10**11, 10**16])
def test_two_cycles_come_strongest_first_on_any_scale_and_in_any_order(range_us):
    rng = np.random.default_rng(0)
    x = rng.random(2000)
    signal = 0.5 * wave(x, 1 / 23.3) + wave(x, 1 / 140.7) + 0.1 * rng.standard_normal(2000)
    found = find_periods((x * range_us).astype(np.int64) - 10**15, signal)
    assert found == pytest.approx([range_us / 1e6 / 140.7, range_us / 1e6 / 23.3], rel=1e-3)


def test_harmonics_are_exact_multiples_of_a_slow_base():
    days = irregular(np.random.default_rng(0))
    base, *harmonics = found_days(days, days % 400 < 130)
    assert base == pytest.approx(400, rel=0.005) and len(harmonics) > 2
    assert [base / period for period in harmonics] == pytest.approx([round(base / period) for period in harmonics])


def test_a_change_in_a_crowded_last_stretch_is_no_cycle():
    rng = np.random.default_rng(0)
    days = np.concatenate([np.arange(0, 950, 2.0).repeat(3), np.arange(950, 1000, 2.0).repeat(400)])
    assert found_days(days, (days >= 950) + 0.1 * rng.standard_normal(len(days))) == []


def test_too_few_times_give_no_cycle():
    assert found_days(np.arange(10.0).repeat(50), np.arange(10).repeat(50) % 2) == []


def test_a_cycle_in_the_wording_feeds_both_pathways(backbone):
    model, _ = add_timestamps(backbone(), "both", corpus=load_corpus(planted(11)))
    assert model.config.found_cycles_seconds == pytest.approx([11 * 86_400], rel=0.01)
    assert model.config.cycles_seconds == [*model.config.found_cycles_seconds, 86_400, 604_800]
    assert model.time_channel.encoding.bank.period_us[0] == pytest.approx(11 * DAY_US, rel=0.01)
    assert model.time_channel.angles.relu[0].in_features == 7


def test_a_found_cycle_of_the_calendar_is_made_exact(backbone):
    assert add_timestamps(backbone(), corpus=load_corpus(planted(7)))[0].config.cycles_seconds == [604_800, 86_400]


def test_shuffled_dates_show_no_cycle(backbone):
    assert add_timestamps(backbone(), corpus=load_corpus(planted(11, True)))[0].config.found_cycles_seconds == []


def test_the_sample_of_a_large_corpus_keeps_texts_with_their_times(monkeypatch):
    monkeypatch.setattr("hf_timestamp.conversion.corpus_statistics.SEARCH_EVENTS", 900)
    monkeypatch.setattr("hf_timestamp.data.store.WINDOW_ROWS", 400)
    times, signals = wording_signals(load_corpus(planted(11)), TimestampProcessor(byte_tokenizer(bos=False)))
    assert len(times) == 900 and find_periods(times, signals) == pytest.approx([11 * 86_400], rel=0.01)


def test_train_finds_a_cycle_and_uses_it_in_the_future_and_inspect_shows_it(backbone, tmp_path, capsys):
    planted(11).to_parquet(tmp_path / "posts.parquet")
    flags = "--sampling single --max-steps 400 --learning-rate 3e-3 --future-fraction 0.2 --mode both --use-cpu"
    run = str(tmp_path / "run")
    main(
        ["train", "--model", backbone(), "--data", str(tmp_path / "posts.parquet"), "--output-dir", run, *flags.split()]
    )
    assert "Period search: 11" in capsys.readouterr().err.replace("10.99", "11")
    future = json.loads((tmp_path / "run/results.json").read_text())["future"]
    assert future["loss"] + 0.01 < future["loss_shuffled_dates"]

    main(["inspect", run, "--json", "--plot", str(tmp_path / "plot.png")])
    report = json.loads(capsys.readouterr().out)
    strongest, drifts = report["periods"][0], [period for period in report["periods"] if period["kind"] == "drift"]
    drift_strength = sum(period["strength"] for period in drifts if period["pathway"] == "embedding")
    assert strongest["kind"] == "found" and strongest["strength"] > max(0.4, 4 * drift_strength)
    assert report["periods"][0]["seconds"] == pytest.approx(11 * 86_400, rel=0.01)
    assert 0 < report["gate_periodic"] < 1 and report["lambda"] != 1
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    main(["inspect", run])
    output = capsys.readouterr().out
    assert all(words in output for words in ("days", "Lambda", "Gate", "Added parameters", "of the rotation"))
