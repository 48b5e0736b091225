"""The trust transformer on real polls: its estimate of a race's margin, beside two simpler means."""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from hf_timestamp import combine_sources, fit_trust

from .jobs import Runner, spread_table

# The first year of each split, and the year after it. A method is fitted on all the elections before its split.
SPLITS = {"validation": (2012, 2018), "test": (2018, 2100)}
MIN_RACES = 10
GRID = [{"steps": steps, "learning_rate": rate} for steps in (100, 400, 1600) for rate in (3e-4, 3e-3)]
PRIOR_RACES, POWERS = (3, 10, 30, 100), (1, 2, 4, 8)


def _split(data: str, split: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The earlier elections and the split's, with a row for each race and pollster: the mean of its polls."""
    polls = pd.read_parquet(data)
    polls = polls[polls.groupby("stream").margin_actual.transform("nunique") == 1]  # a few races mix two match-ups
    rows = polls.groupby(["stream", "source"], as_index=False).agg(
        said=("margin_poll", "mean"), truth=("margin_actual", "first"), time=("election_date", "first")
    )
    rows = rows[rows.groupby("stream").said.transform("size") > 1]  # a lone pollster leaves nothing to weigh
    year, (first, end) = rows.time.dt.year, SPLITS[split]
    return rows[year < first], rows[(year >= first) & (year < end)]


def _errors(rows: pd.DataFrame, weights: Any) -> pd.Series:
    sums = (
        rows.assign(miss=weights * (rows.said - rows.truth), weight=weights).groupby("stream")[["miss", "weight"]].sum()
    )
    return (sums.miss / sums.weight).abs()


def _past_error_weights(past: pd.DataFrame, rows: pd.DataFrame, prior_races: int, power: int) -> pd.Series:
    """1 / (the pollster's mean past error)^power, with `prior_races` races of the overall error added."""
    errors = (past.said - past.truth).abs()
    own = errors.groupby(past.source)
    shrunk = (own.sum() + prior_races * errors.mean()) / (own.count() + prior_races)
    return rows.source.map(shrunk).fillna(errors.mean()) ** -power


def polls_run(data: str, split: str, seed: int, steps: int, learning_rate: float) -> dict[str, Any]:
    past, rows = _split(data, split)
    counts, both = past.source.value_counts(), pd.concat([past, rows])
    # A rare or new pollster takes one of a few nameless columns. Margins are measured from their race's plain mean.
    rare = ~both.source.isin(counts.index[counts >= MIN_RACES])
    names = both.source.mask(rare, "other " + rare.groupby(both.stream).cumsum().astype(str))
    table = both.assign(source=names).pivot(index="stream", columns="source", values="said")
    races, centre, sources = both.groupby("stream").first(), table.mean(axis=1), list(table.columns)
    table = table.sub(centre, axis=0).assign(truth=races.truth - centre, time=races.time)
    earlier = table.index.isin(past.stream)
    model = fit_trust(table[earlier], "time", "truth", sources, steps=steps, learning_rate=learning_rate, seed=seed)
    return {"errors": (combine_sources(model, table[~earlier], "time") - table.truth[~earlier]).abs().tolist()}


def polls_tables(runner: Runner, data: str) -> str:
    trials = runner.run(polls_run, (({}, {"data": data, "split": "validation", "seed": 0} | each) for each in GRID))
    best = GRID[trials.errors.map(np.mean).argmin()]
    past, rows = _split(data, "validation")
    rule = min(product(PRIOR_RACES, POWERS), key=lambda r: _errors(rows, _past_error_weights(past, rows, *r)).mean())

    runs = runner.run(polls_run, (({}, {"data": data, "split": "test", "seed": seed} | best) for seed in range(3)))
    past, rows = _split(data, "test")
    plain = _errors(rows, 1.0).to_numpy()
    methods = {"plain mean": [plain], "weighted by past error": [_errors(rows, _past_error_weights(past, rows, *rule))]}
    scores = []
    for method, errors in (methods | {"trust transformer": list(runs.errors)}).items():
        gaps = np.mean(errors, axis=0) - plain
        scores += [(method, "mean error", np.mean(each)) for each in errors]
        scores += [(method, "against the plain mean", gaps.mean()), (method, "95% margin", 1.96 * stats.sem(gaps))]
    table = spread_table(pd.DataFrame(scores, columns=["method", "name", "value"]), "method", "name", "value", ".3f")
    return f"{len(plain)} races. Chosen on validation: {best}; prior races and power {rule}.\n\n{table}"
