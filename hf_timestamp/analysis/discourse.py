"""A corpus as points that move through time: where its consensus is, where it is heading, and where a claim lies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pandas as pd
from scipy import sparse

from ..data.outliers import usual_range, without_outliers
from ..data.store import corpus_labels, corpus_times, how_read
from ..modeling.clock import SECOND_US, UNKNOWN_TIME
from ..modeling.instants import format_period, format_time
from ..series.table import read_times
from ..training.fitting import parse_length
from .passages import require_text
from .vectors import model_vectors, word_vectors

HISTORY_SHARE = 0.25
STEPS_A_WINDOW = 32
SHOWN_WORDS = 12


@dataclass
class Consensus:
    """A corpus in the window before a time.

    Attributes:
        position: The mean of the window's vectors.
        motion: Their least-squares slope through time, per window. Noise in it is independent of noise in the mean.
        typical, leading: The window's text nearest the position, and the one best aligned with the motion.
        rising, falling: The words that make up most of the motion. A model's vectors have none.
        claims: Each claim's `text`, `distance`, `farther_than` and `alignment`.
        spread: The distance and alignment of each of the window's own events (events, 2).
    """

    time: str
    window: str
    events: int
    position: np.ndarray
    motion: np.ndarray
    typical: str
    leading: str
    rising: list[str]
    falling: list[str]
    claims: pd.DataFrame
    spread: np.ndarray


def _course(vectors: Any, times: np.ndarray, window_us: int) -> tuple[np.ndarray, np.ndarray]:
    """The position c = mean(x), and the motion m = Σ (t − t̄)·x / Σ (t − t̄)², with t in windows."""
    centred = (times - times[0]) / window_us
    centred -= centred.mean()
    return vectors.mean(axis=0), centred @ vectors / (centred @ centred)


def _bearings(vectors: Any, position: np.ndarray, motion: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distance ‖x − c‖, and the alignment cos(x − c, m)."""
    distance = np.sqrt(((vectors * vectors).sum(axis=1) - 2 * vectors @ position + position @ position).clip(0))
    return distance, (vectors @ motion - position @ motion) / np.maximum(distance * np.linalg.norm(motion), 1e-6)


def _top_words(words: np.ndarray | None, weights: np.ndarray) -> list[str]:
    top = np.argsort(-weights, kind="stable")[:SHOWN_WORDS]
    return [] if words is None else words[top[weights[top] > 0]].tolist()


def _embed(texts: Sequence[str], model: Any, processor: Any) -> tuple[Any, Any]:
    if (model is None) != (processor is None):
        raise ValueError("Give both the `model` and its `processor`, or neither.")
    return word_vectors(texts) if model is None else (model_vectors(model, processor, texts), None)


def dated_texts(corpus: datasets.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have a time and a text, in order of time, and their times."""
    times = corpus_times(corpus)
    written = np.array([bool(text and text.strip()) for text in corpus["text"][:]], dtype=bool)
    rows = np.flatnonzero(written & (times != UNKNOWN_TIME))
    if not len(rows):
        raise ValueError("No event has both a text and a time.")
    rows = rows[np.argsort(times[rows], kind="stable")]
    return rows, times[rows]


def consensus_at(
    corpus: datasets.Dataset,
    time: Any,
    claims: str | Sequence[str] = (),
    *,
    window: Any = None,
    model: Any = None,
    processor: Any = None,
    **time_format: Any,
) -> Consensus:
    """The consensus just before `time`, and where claims made then lie. It reads no event from `time` on.

    Args:
        window: A length of time. By default, a quarter of the corpus's history up to `time`.
        model, processor: To place texts by a model's hidden states, not by their words.
    """
    claims = [require_text(claim, "claim") for claim in ([claims] if isinstance(claims, str) else claims)]
    (when,) = read_times(time, "The time", time_format, how_read(corpus)["time_defaults"]).tolist()
    rows, times = dated_texts(corpus)
    first = usual_range(times[times < when])[0] if times[0] < when else when
    window_us = max(int((when - first) * HISTORY_SHARE), 1) if window is None else length_us(window)
    inside, span = slice(*np.searchsorted(times, [when - window_us, when])), format_period(window_us / SECOND_US)
    if len(np.unique(times[inside])) < 2:
        raise ValueError(
            f"A motion needs events at two times or more, and the {span} before {format_time(when)} have none such. "
            f"The corpus runs from {format_time(times[0])} to {format_time(times[-1])}. Give another time or window."
        )
    texts = corpus.select_columns("text")[rows[inside]]["text"]
    vectors, words = _embed([*texts, *claims], model, processor)
    position, motion = _course(vectors[: len(texts)], times[inside], window_us)
    (usual, distance), (along, alignment) = (np.split(v, [len(texts)]) for v in _bearings(vectors, position, motion))
    farther = np.searchsorted(np.sort(usual), distance) / len(usual)
    return Consensus(
        time=format_time(when),
        window=span,
        events=len(texts),
        position=position,
        motion=motion,
        typical=texts[usual.argmin()],
        leading=texts[along.argmax()],
        rising=_top_words(words, motion),
        falling=_top_words(words, -motion),
        claims=pd.DataFrame({"text": claims, "distance": distance, "farther_than": farther, "alignment": alignment}),
        spread=np.stack([usual, along], axis=1),
    )


def length_us(window: Any) -> int:
    return round(parse_length(window, "window") * SECOND_US)


def _distance_to_others(claims: Any, own: np.ndarray, vectors: Any, sources: np.ndarray) -> np.ndarray:
    """‖x − mean of the `vectors` that are not by x's own source‖; NaN if there are none. Source −1 is nobody's own."""
    present, number = np.unique(own, return_inverse=True)
    by_source = sparse.csr_array((sources == present[:, None]) & (present[:, None] >= 0), dtype=float)
    sums, total = by_source @ vectors, vectors.sum(axis=0)
    counts = (len(sources) - by_source.sum(axis=1))[number]
    counts[counts == 0] = np.nan
    product = (claims @ total - (claims * sums[number]).sum(axis=1)) / counts
    square = (total @ total - 2 * sums @ total + (sums * sums).sum(axis=1))[number] / counts**2
    return np.sqrt(((claims * claims).sum(axis=1) - 2 * product + square).clip(0))


def follow_up(vectors: Any, times: np.ndarray, sources: np.ndarray, window_us: int, lag: int = 0) -> pd.DataFrame:
    """Each event's `distance` and `alignment` in its day, and its `approach`: how much nearer the next window lay.

    Events share their windows in steps of 1/32 of a window, and neither window holds the step itself. A figure is NaN
    where the corpus does not cover its windows.

    Args:
        vectors, times, sources: In order of time.
        lag: Moves the two windows of `approach` this many windows later.
    """
    step_us = max(window_us // STEPS_A_WINDOW, 1)
    steps, found = times // step_us, np.full((len(times), 3), np.nan)

    def span(start: int, length: int = window_us) -> slice:
        return slice(*np.searchsorted(times, [start, start + length]))

    for start in np.unique(steps) * step_us:
        now, past, end = span(start, step_us), span(start - window_us), start + step_us + lag * window_us
        claims = vectors[now]
        if past.stop > past.start and times[past.start] < times[past.stop - 1]:
            found[now, :2] = np.transpose(_bearings(claims, *_course(vectors[past], times[past], window_us)))
        if start - window_us >= times[0] and end + window_us <= times[-1]:
            windows = span(end - window_us) if lag else past, span(end)
            before, after = (_distance_to_others(claims, sources[now], vectors[w], sources[w]) for w in windows)
            found[now, 2] = before - after
    return pd.DataFrame(found, columns=["distance", "alignment", "approach"])


def approaches(corpus: datasets.Dataset, window: Any, until_us: int | None, model: Any, processor: Any) -> pd.Series:
    """Each event's `approach` by other sources, indexed by its row. The window is a tenth of the range by default."""
    rows, times = dated_texts(corpus)
    if until_us is not None:
        rows, times = rows[times <= until_us], times[times <= until_us]
    if not len(rows):
        return pd.Series(dtype=float)
    usual = without_outliers(times) != UNKNOWN_TIME
    rows, times = rows[usual], times[usual]
    window_us = max(int(times[-1] - times[0]) // 10, 1) if window is None else length_us(window)
    vectors = _embed(corpus.select_columns("text")[rows]["text"], model, processor)[0]
    return follow_up(vectors, times, corpus_labels(corpus, "source")[1][rows], window_us).approach.set_axis(rows)
