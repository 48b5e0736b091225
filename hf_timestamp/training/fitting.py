"""What a model takes from its training corpus: the range, the cycles and the list of sources."""

import math
from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np

from ..data.store import corpus_labels
from ..modeling.clock import CYCLE_SECONDS, SECOND_US, UNKNOWN_TIME
from ..modeling.instants import format_time

MAX_SOURCES = 1_000_000
DEFAULT_CYCLES = ("day", "week", "year")


def fit_range(times: np.ndarray) -> tuple[int, int]:
    """The origin and the length of the range, in microseconds."""
    known = times[times != UNKNOWN_TIME]
    if not len(known):
        raise ValueError("No event has a time. Check the time column.")
    if known.min() == known.max():
        raise ValueError(
            f"There is only a single distinct time, {format_time(known[0])}, and a model needs at least two to learn "
            "anything about time. Check the time column."
        )
    return int(known.min()), int(known.max() - known.min())


def calendar_cycles(range_us: int, times: np.ndarray | None = None) -> list[float]:
    """Day, week and year, less any that the range does not hold twice or in which the times never vary.

    A corpus of whole dates says nothing about noon, so a daily cycle would give noon an untrained encoding.
    """
    cycles = [CYCLE_SECONDS[name] for name in DEFAULT_CYCLES if range_us >= 2 * CYCLE_SECONDS[name] * SECOND_US]
    if times is None:
        return cycles
    known = times[:: len(times) // 100_000 + 1]
    known = known[known != UNKNOWN_TIME]
    # Phases within about an hour a day of each other count as one, which allows for daylight saving time.
    return [s for s in cycles if abs(np.exp(2j * math.pi * (known / SECOND_US % s) / s).mean()) < 0.98]


def parse_cycles(cycles: Sequence[Any]) -> list[float]:
    """Names, seconds or timedeltas to seconds."""
    periods = []
    for cycle in [cycles] if isinstance(cycles, str) else cycles:
        try:
            seconds = cycle.total_seconds() if hasattr(cycle, "total_seconds") else CYCLE_SECONDS.get(cycle, cycle)
            periods.append(float(seconds))
        except (TypeError, ValueError):
            periods.append(math.nan)
        if not 1e-5 <= periods[-1] < 1e12:
            raise ValueError(
                f"The cycle {cycle!r} is neither a number of seconds nor one of {', '.join(CYCLE_SECONDS)}."
            )
    return periods


def fit_sources(corpus: datasets.Dataset, min_count: int) -> list[str]:
    """The sources with at least `min_count` events, in sorted order."""
    if "source" not in corpus.column_names:
        return []
    names, index = corpus_labels(corpus, "source")
    counts = np.bincount(index[index >= 0], minlength=len(names))
    return sorted(names[number] for number in np.flatnonzero(counts >= min_count))


def check_sources(sources: Sequence[Any]) -> list[str]:
    if isinstance(sources, str):
        raise ValueError(f"`sources` is a list of names, such as [{sources!r}].")
    if len(sources) > MAX_SOURCES:
        raise ValueError(
            f"There are {len(sources):,} sources, and the limit is {MAX_SOURCES:,}. Raise --min-source-count "
            "(min_source_count= in Python), so that more of the rare ones share the unknown entry."
        )
    return list(dict.fromkeys(map(str, sources)))
