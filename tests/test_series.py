import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from experiments.jobs import Runner, spread_table
from experiments.synthetic import TRUST_RANGE_DAYS, future_fifth, trust_table, two_cycles
from experiments.trust import ARMS
from helpers import close, gap, shake
from scipy import stats
from transformers import AutoModel

from hf_timestamp import combine_sources, fit_forecaster, fit_trust, forecast, inspect_model, source_weights
from hf_timestamp.cli.main import main
from hf_timestamp.modeling.configuration_timestamp import ABLATIONS
from hf_timestamp.modeling.modeling_series import SeriesConfig
from hf_timestamp.series import forecast_batch, span_rows

NAMES = ["source_0", "source_1", "source_2"]
SERIES, TABLE = two_cycles(86_400 * 365, 0), trust_table(3, 100, 0, rows=6000)
PAST, TRUST_PAST = SERIES[~future_fifth(SERIES)], TABLE[~future_fifth(TABLE)]


@pytest.fixture(scope="module")
def forecaster():
    return fit_forecaster(PAST, "time", "value", steps=150)


@pytest.fixture(scope="module")
def trust():
    return fit_trust(TRUST_PAST, "time", "truth", NAMES, steps=200)


def untrained_trust(**settings):
    return shake(fit_trust(TRUST_PAST, "time", "truth", NAMES, steps=0, **{"cycles": []} | settings))


def test_the_forecaster_predicts_the_future(forecaster):
    future = SERIES[future_fifth(SERIES)]
    predicted = forecast(forecaster, SERIES, "time", "value", at=future.time)
    assert (predicted.index == future.time).all()
    assert np.mean((predicted.to_numpy() - future.value) ** 2) < 0.03  # the noise alone gives 0.01


def test_a_forecast_reads_nothing_from_its_own_time_or_later(forecaster):
    at = SERIES.time[1700]
    spoiled = SERIES.assign(value=SERIES.value.mask(SERIES.time >= at, 1e6)).sample(frac=1, random_state=0)
    assert forecast(forecaster, spoiled, "time", "value", at).equals(forecast(forecaster, SERIES, "time", "value", at))
    with pytest.raises(ValueError, match="no value before"):
        forecast(forecaster, SERIES, "time", "value", "1999")


@pytest.mark.parametrize("sampling", ["ordered", "random"])
def test_training_contexts_end_before_their_target(forecaster, sampling):
    config = type(forecaster.config)(sampling=sampling, horizon=5)
    times = torch.arange(300) // 3
    batch = forecast_batch(times, times.double(), torch.arange(30, 300), config, torch.Generator().manual_seed(0))
    assert (batch["timestamps"] < batch["target_timestamps"][:, None]).all()
    assert (batch["target_timestamps"] - batch["timestamps"][:, 0] <= 2).all()


def test_a_series_without_cycles_is_still_followed_in_the_future():
    table = SERIES.assign(value=1e9 + np.cumsum(np.random.default_rng(0).standard_normal(len(SERIES))))
    model, future = fit_forecaster(table[:1600], "time", "value", steps=200), table[1600:]
    errors = forecast(model, table, "time", "value", future.time).to_numpy() - future.value
    assert model.config.cycles_seconds == [] and np.mean(errors**2) < 2.5  # the context's mean would give about 8


def test_the_trust_model_names_the_expert_in_the_future(trust):
    future = TABLE[future_fifth(TABLE)]
    weights = source_weights(trust, future.time)
    assert list(weights.columns) == NAMES and np.allclose(weights.sum(axis=1), 1)
    assert (weights.to_numpy().argmax(axis=1) == future.expert).mean() > 0.95
    assert np.mean((combine_sources(trust, future, "time") - future.truth) ** 2) < 0.1


def test_a_silent_source_gets_no_weight(trust):
    rows = TABLE[:50].assign(source_0=np.nan, source_2=np.nan)
    assert np.allclose(combine_sources(trust, rows, "time"), rows.source_1)
    assert combine_sources(trust, rows.assign(source_1=np.nan), "time").isna().all()


@pytest.mark.parametrize("encoding", SeriesConfig.encodings)
def test_every_encoding_trains_saves_and_loads(encoding, tmp_path):
    models = {
        "forecast": lambda steps: fit_forecaster(PAST, "time", "value", steps=steps, encoding=encoding, cycles=["day"]),
        "trust": lambda steps: fit_trust(TRUST_PAST, "time", "truth", NAMES, steps=steps, encoding=encoding, cycles=[]),
    }
    for name, fit in models.items():
        model, start = fit(3), dict(fit(0).named_parameters())
        same = [key for key, value in model.named_parameters() if torch.equal(value, start[key])]
        assert same == [] or (encoding, same) == ("none", ["query.weight"])
        model.save_pretrained(tmp_path / name)
        loaded = AutoModel.from_pretrained(tmp_path / name)
        if name == "trust":
            assert np.allclose(*(combine_sources(m, TABLE[:20], "time") for m in (model, loaded)), atol=1e-5)
        else:
            assert np.allclose(*(forecast(m, SERIES, "time", "value", "2016-02") for m in (model, loaded)), atol=1e-5)
        assert bool(inspect_model(loaded).periods) == (encoding in ("fitted", "paper000", "paper002"))


def test_series_checkpoints_work_without_the_package(trust, forecaster, tmp_path):
    times = torch.tensor([[1_500_000_000 * 10**6, 1_500_900_000 * 10**6]])
    inputs = {"trust": (torch.randn(1, 2, 3), times), "forecast": (torch.randn(1, 2), times, times[:, 1] + 10**10)}
    torch.save(inputs, tmp_path / "inputs.pt")
    trust.save_pretrained(tmp_path / "trust")
    forecaster.save_pretrained(tmp_path / "forecast")
    code = """
import sys
sys.modules["hf_timestamp"] = None
import torch, transformers
load = lambda name: transformers.AutoModel.from_pretrained(f"./{name}", trust_remote_code=True)
torch.save([load(name)(*inputs).prediction for name, inputs in torch.load("inputs.pt").items()], "outputs.pt")
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    expected = [trust(*inputs["trust"]).prediction, forecaster(*inputs["forecast"]).prediction]
    close(torch.load(tmp_path / "outputs.pt"), expected)


def test_inspect_reads_a_series_model(trust, forecaster, tmp_path, capsys):
    trust.save_pretrained(tmp_path)
    main(["inspect", str(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out)["periods"][0]["seconds"] == pytest.approx(100 * 86_400, rel=0.01)
    assert [period.kind for period in inspect_model(forecaster).periods[:2]] == ["found", "found"]


@pytest.mark.parametrize("ablation", ABLATIONS)
def test_each_ablation_changes_the_gradients(ablation):
    def gradient(**settings):
        model = untrained_trust(**settings)
        times = torch.from_numpy(TABLE.time[::1000].dt.as_unit("us").astype("int64").to_numpy().copy())[None]
        model(torch.arange(18.0).view(1, 6, 3).sin(), times, torch.zeros(1, 6)).loss.backward()
        return model.time_encoding.bank.phase.grad

    assert gap(gradient(ablations=[ablation]), gradient()) > 1e-7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"truth": "n/a"}, "'truth', row 1: 'n/a' is not a finite number"),
        ({"time": "soon"}, "'time', row 1: cannot read 'soon'"),
        ({"time": None}, "row 1 has no time"),
        ({"time": "2020"}, "single distinct time"),
    ],
)
def test_a_bad_table_names_the_cause_and_the_place(change, message):
    with pytest.raises(ValueError, match=message):
        fit_trust(TABLE.assign(**change), "time", "truth", NAMES)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="no column 'price'"):
        fit_forecaster(PAST, "time", "price")
    with pytest.raises(ValueError, match="needs more than context_points"):
        fit_forecaster(PAST[:20], "time", "value")
    with pytest.raises(TypeError, match="horizn"):
        fit_forecaster(PAST, "time", "value", horizn=3)
    with pytest.raises(ValueError, match="the truth, cannot be one of them"):
        fit_trust(TABLE, "time", "truth", ["truth", *NAMES])


def test_spans_are_log_uniform_and_evenly_filled():
    rows = span_rows(torch.arange(100_000), 4000, torch.Generator().manual_seed(0))
    counts, _ = np.histogram(rows[:, -1] - rows[:, 0], [10, 100, 1000, 10_000, 100_000])
    assert counts.min() > 700 and np.ptp(np.diff(rows), axis=1).max() <= 1


class TestTheTrustTaskDoesNotLeak:
    table = trust_table(8, 365, 0, rows=40_000)
    values = table.filter(like="source_").to_numpy()
    is_truth = values == table.truth.to_numpy()[:, None]

    def test_noise_is_distributed_like_the_truth(self):
        assert stats.ks_2samp(self.values[self.is_truth], self.values[~self.is_truth]).pvalue > 0.01
        ranks = (self.values < self.table.truth.to_numpy()[:, None]).sum(axis=1)
        assert stats.chisquare(np.bincount(ranks)).pvalue > 0.01

    def test_there_is_one_expert_at_a_time_and_each_has_an_equal_share(self):
        assert (self.is_truth.sum(axis=1) == 1).all() and (self.is_truth.argmax(axis=1) == self.table.expert).all()
        assert np.allclose(self.is_truth.mean(axis=0), 1 / 8, atol=0.015)

    def test_a_time_does_not_fix_a_value(self):
        assert self.table.time.is_unique and abs(self.table.truth.autocorr()) < 0.02
        assert abs(self.table.truth.corr(trust_table(8, 365, 1, rows=40_000).truth)) < 0.02

    def test_the_future_holds_a_whole_cycle(self):
        future = self.table[future_fifth(self.table)]
        assert future.time.max() - future.time.min() > pd.Timedelta(days=500) and future.expert.nunique() == 8
        with pytest.raises(ValueError, match="whole one"):
            trust_table(8, TRUST_RANGE_DAYS / 4, 0)

    @pytest.mark.parametrize("arm", ["default", "value and time", "value and source", "value alone"])
    def test_a_removed_input_reaches_the_model_by_no_route(self, arm):
        model, values, times = untrained_trust(**ARMS[arm]), torch.randn(2, 4, 3), torch.arange(8).view(2, 4)
        times = model.config.origin_us + times * 10**13
        prediction = model(values, times).prediction
        assert (gap(model(values, times + 10**13).prediction, prediction) > 1e-5) == (
            arm in ("default", "value and time")
        )
        swapped = model(values.flip(-1), times).prediction
        assert (gap(swapped, prediction) > 1e-5) == (arm in ("default", "value and source"))


def test_the_runner_resumes_and_never_reuses_other_settings(tmp_path):
    runner = Runner(tmp_path, workers=1)
    jobs = [({"arm": "a", "task": "t"}, {"score": score}) for score in (1.0, 3.0)]
    assert "| a | 2.0 ± 1.4 |" in spread_table(runner.run(dict, jobs), "arm", "task", "score", ".1f")
    for path in tmp_path.glob("*.json"):
        path.write_text(json.dumps({"result": {"score": -1.0}}))
    assert runner.run(dict, [*jobs, ({}, {"score": 5.0})]).score.tolist() == [-1, -1, 5]
