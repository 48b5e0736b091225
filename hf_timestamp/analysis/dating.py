"""When, and by whom, a text was written: the model's likelihood of it, turned around by Bayes' rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import datasets
import numpy as np
import pandas as pd
from scipy.special import softmax
from tqdm.auto import tqdm

from ..modeling.clock import UNKNOWN_TIME
from ..modeling.processing_timestamp import TimestampProcessor
from ..modeling.sources import UNKNOWN_SOURCE
from ..modeling.times import parse_times
from ..series.table import read_times
from ..training.evaluation import fit_context
from .candidates import Candidates
from .discourse import dated_texts
from .passages import Passage, continuation, dates, require_text
from .wording import Wording

TEMPERATURE = 1.4
TEMPERATURES = np.geomspace(1 / 8, 64, 109)


@dataclass
class Dating:
    """A text's date.

    Attributes:
        best: The median of the probabilities, which is the guess with the least expected error.
        low, high: The interval, with equal probability left on each side.
        probabilities: That of each candidate date's stretch of time. They sum to 1.
    """

    best: pd.Timestamp
    low: pd.Timestamp
    high: pd.Timestamp
    probabilities: pd.Series


def _candidates(
    model: Any, processor: TimestampProcessor, wording: Wording | None = None, between: Any = None, **time_format: Any
) -> Candidates:
    if model.config.mode == "ordinal":
        raise ValueError('A model in the mode "ordinal" gives a text the same likelihood on every date.')
    ends = []
    if between is not None:
        if isinstance(between, str) or len(between) != 2:
            raise ValueError(f"The dates to search between are {between!r}. Give the first time, and then a later one.")
        ends = parse_times([between], processor.time_format(**time_format)).tolist()
    return Candidates.of(model.config, ends, () if wording is None else wording.quantiles_us)


def _check(level: float = 0.5, temperature: float = 1.0) -> None:
    if not 0 < level < 1:
        raise ValueError(f"The interval's level is {level}; it must be between 0 and 1, such as 0.8.")
    if not temperature > 0:
        raise ValueError(f"The temperature is {temperature}; it must be above 0.")


def _curve(model: Any, passage: Passage, source_id: int, candidates: Candidates, wording: Wording | None) -> np.ndarray:
    curve = candidates.search(partial(passage.scores, model, source_ids=source_id))
    return curve if wording is None else wording.sharpen(curve, passage.tokens, candidates.times)


def guesses(candidates: Candidates, curves: Any, temperature: float, level: float) -> np.ndarray:
    """The low end, best guess and high end (texts, 3), from log-likelihoods (texts, cells)."""
    shares = (1 - level) / 2, 0.5, (1 + level) / 2
    return np.array([candidates.quantiles(row, shares) for row in candidates.probabilities(curves, temperature)])


def coverage(bounds: np.ndarray, times: np.ndarray) -> float:
    return float(np.mean((bounds[:, 0] <= times) & (times <= bounds[:, 2])))


def fit_temperature(candidates: Candidates, curves: Any, times: np.ndarray, level: float) -> float:
    """The temperature at which the share of intervals that hold the true time is nearest to `level`."""
    misses = np.abs([coverage(guesses(candidates, curves, each, level), times) - level for each in TEMPERATURES])
    return float(np.median(TEMPERATURES[misses == misses.min()]))


def date_text(
    model: Any,
    processor: TimestampProcessor,
    text: str,
    source: str | None = None,
    *,
    wording: Wording | None = None,
    between: Sequence[Any] | None = None,
    level: float = 0.8,
    temperature: float = TEMPERATURE,
    **time_format: Any,
) -> Dating:
    """A probability over time for an undated text, with a best guess and an interval.

    Args:
        source: Its writer, if that is known.
        wording: A dated corpus's counts, from `count_wording`, which sharpen the model's likelihood.
        between: The first and last time to consider. By default, the training range.
        temperature: Divides the log-likelihoods. `calibrate_dating` measures the right one for a model.
    """
    _check(level, temperature)
    candidates = _candidates(model, processor, wording, between, **time_format)
    curve = _curve(model, Passage.of(model, processor, text), processor.source_ids([source])[0], candidates, wording)
    low, best, high = dates(guesses(candidates, [curve], temperature, level)[0])
    probabilities = candidates.probabilities(curve, temperature)
    return Dating(best, low, high, pd.Series(probabilities, dates(candidates.times), name="probability"))


def calibrate_dating(
    model: Any,
    processor: TimestampProcessor,
    corpus: datasets.Dataset,
    tokens: int = 128,
    *,
    wording: Wording | None = None,
    passages: int = 100,
    level: float = 0.8,
    seed: int = 0,
) -> float:
    """The `temperature` at which intervals hold the true date as often as `level` says.

    Args:
        corpus: Dated texts from inside the training range that the model was not trained on.
        tokens: The length of the texts to be dated. A longer event gives passages of this length.
        wording: That which `date_text` will get. It must not have counted these texts.
        passages: How many to date.
    """
    _check(level)
    candidates, rng = _candidates(model, processor, wording), np.random.default_rng(seed)
    rows, times = dated_texts(corpus)
    inside = rng.permutation(np.flatnonzero((candidates.edges[0] <= times) & (times <= candidates.edges[-1])))
    if min(len(inside), passages, tokens) < 1:
        raise ValueError("Calibration needs at least one passage, from an event dated inside the training range.")
    chosen, curves = np.resize(inside, passages), []
    for row in tqdm(rows[chosen].tolist(), desc="Calibrating", leave=False, disable=None):
        ids = processor.tokenize([corpus[row]["text"]])[0]
        start = rng.integers(max(len(ids) - tokens, 0) + 1)
        passage = Passage(processor, ids[start : start + tokens], [], fit_context(model, None))
        curves.append(_curve(model, passage, UNKNOWN_SOURCE, candidates, wording))
    return fit_temperature(candidates, curves, times[chosen], level)


def attribute_text(
    model: Any,
    processor: TimestampProcessor,
    text: str,
    time: Any = None,
    *,
    sources: Sequence[str] | None = None,
    temperature: float = TEMPERATURE,
    **time_format: Any,
) -> pd.Series:
    """The probability that each source wrote a text, if one of them did; the likeliest comes first.

    Args:
        time: When it was written, if that is known.
        sources: Those to consider. By default, all that the model knows.
    """
    _check(temperature=temperature)
    if not processor.sources:
        raise ValueError("This model has no sources. Train it with --source-column.")
    names = list(dict.fromkeys(processor.sources if sources is None else sources))
    ids = processor.source_names.look_up(names)
    if isinstance(sources, str) or not names or UNKNOWN_SOURCE in ids:
        wrong = sources if isinstance(sources, str) or not names else names[ids.argmin()]
        raise ValueError(f"The sources must be a list of names that the model knows, and {wrong!r} is not.")
    when = UNKNOWN_TIME if time is None else int(read_times(time, "The time", time_format, processor.time_defaults))
    scores = softmax(Passage.of(model, processor, text).scores(model, when, ids) / temperature)
    return pd.Series(scores, pd.Index(names, name="source"), name="probability").sort_values(ascending=False)


def phrase_history(
    model: Any,
    processor: TimestampProcessor,
    phrase: str,
    prompt: str = "",
    source: str | None = None,
    *,
    between: Sequence[Any] | None = None,
    **time_format: Any,
) -> pd.Series:
    """The log-probability, in nats, that `phrase` comes next after `prompt`, at each candidate date."""
    times = _candidates(model, processor, between=between, **time_format).times
    given, tokens = continuation(processor, prompt, require_text(phrase, "phrase"))
    passage = Passage(processor, tokens, given, fit_context(model, None))
    return pd.Series(
        passage.scores(model, times, processor.source_ids([source])[0]), dates(times), name="log_probability"
    )
