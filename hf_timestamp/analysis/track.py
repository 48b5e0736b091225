"""Each source's track record."""

from typing import Any

import datasets
import numpy as np
import pandas as pd
from scipy import stats

from ..data.store import column, corpus_labels, corpus_times, how_read
from ..modeling.clock import UNKNOWN_TIME
from ..series.table import read_times
from .discourse import approaches

PRIOR_CLAIMS = 10


def _outcomes(corpus: datasets.Dataset, until_us: int | None) -> pd.Series:
    outcomes = pd.Series(column(corpus, "outcome").to_numpy(), dtype=float)
    if until_us is None:
        return outcomes
    if "outcome_time" not in corpus.column_names:
        raise ValueError(
            "A record up to a time must know when each outcome came out. Name that column with --outcome-time-column "
            "(outcome_time= in Python); it may be the time column itself."
        )
    known = corpus_times(corpus.select_columns(["text", "outcome_time"]).rename_column("outcome_time", "timestamp"))
    return outcomes[(known != UNKNOWN_TIME) & (np.maximum(known, corpus_times(corpus)) <= until_us)]


def track_record(
    corpus: datasets.Dataset,
    time: Any = None,
    *,
    window: Any = None,
    model: Any = None,
    processor: Any = None,
    **time_format: Any,
) -> pd.DataFrame:
    """How far other sources later moved toward each source's claims; or, if the corpus has outcomes, their mean.

    Args:
        time: Only what was known by then counts.
        window: How far "later" reaches. By default, a tenth of the corpus's range.
        model, processor: To place texts by a model's hidden states, not by their words.

    Returns:
        For each source, highest `score` first: its `claims`, their `mean` with a 95% interval from `low` to `high`, and
        the `score`, which is that mean with ten claims of the overall mean added, so that no lucky claim leads.
    """
    if "source" not in corpus.column_names:
        raise ValueError("A track record needs each event's source. Name its column with --source-column (source=).")
    until_us = (
        None if time is None else int(read_times(time, "The time", time_format, how_read(corpus)["time_defaults"]))
    )
    settled = "outcome" in corpus.column_names
    values = _outcomes(corpus, until_us) if settled else approaches(corpus, window, until_us, model, processor)
    names, index = corpus_labels(corpus, "source")
    values = values[values.notna() & (index[values.index] >= 0)] if len(values) else values
    if values.empty:
        need = "a known outcome" if settled else "other sources' events in a whole window both before and after it"
        raise ValueError(f"No claim can be judged: none has a source and {need}.")
    groups = values.groupby(np.array(names, dtype=object)[index[values.index]])
    claims, mean = groups.count(), groups.mean()
    margin = stats.t.ppf(0.975, claims - 1) * groups.sem()
    score = (groups.sum() + PRIOR_CLAIMS * values.mean()) / (claims + PRIOR_CLAIMS)
    table = pd.DataFrame({"claims": claims, "mean": mean, "low": mean - margin, "high": mean + margin, "score": score})
    return table.rename_axis("source").sort_values("score", ascending=False, kind="stable")
