"""What a model takes from its training corpus: the range, the cycles and the list of sources."""

import logging
import math
import re
from collections.abc import Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.outliers import usual_range, without_outliers
from ..data.store import corpus_labels, corpus_times
from ..data.timelines import tokenize_corpus
from ..modeling import TimestampConfig, TimestampProcessor
from ..modeling.clock import CYCLE_SECONDS, SECOND_US, UNKNOWN_TIME
from ..modeling.instants import format_period, format_time
from ..modeling.source_names import as_name
from .periods import find_periods

logger = logging.getLogger(__name__)

MAX_SOURCES = 1_000_000
DEFAULT_CYCLES = ("day", "week", "year")
MAX_FOUND_CYCLES = 8
MIN_SOURCE_COUNT = 3
DRIFT_SLOWER_BY = 4
SPANS, QUANTILE_SHARES = 11, 64
# With fewer distinct times than this to a turn, and in all, a cycle's phase only tells those times apart.
TIMES_A_TURN, MANY_TIMES = 3, 1000
SEARCH_EVENTS, SEARCH_TOKENS, SEARCH_CHANNELS = 30_000, 256, 64


def fit_range(times: np.ndarray) -> tuple[int, int]:
    """The origin and the length of the range, in microseconds. Lone times far from the rest lie outside it."""
    known = times[times != UNKNOWN_TIME]
    if not len(known):
        raise ValueError("No event has a time. Check the time column.")
    if known.min() == known.max():
        raise ValueError(
            f"There is only a single distinct time, {format_time(known[0])}, and a model needs at least two to learn "
            "anything about time. Check the time column."
        )
    first, last = usual_range(known)
    if len(outliers := known[(known < first) | (known > last)]):
        logger.warning(
            f"{len(outliers):,} of {len(known):,} times, such as {format_time(outliers[0])}, lie far from the rest. "
            f"The range is {format_time(first)} to {format_time(last)}, and they are learned as its nearer end."
        )
    return first, last - first


def fit_quantiles(times: np.ndarray, earlier_us: Sequence[int] = (), earlier_events: int = 0) -> list[int]:
    """Times that cut these events into equal shares, together with those that had the quantiles `earlier_us`."""
    points = np.concatenate([times, np.array(earlier_us, dtype=np.int64)])
    weights = np.append(np.ones(len(times)), np.full(len(earlier_us), earlier_events / max(len(earlier_us), 1)))
    return np.quantile(points, np.linspace(0, 1, QUANTILE_SHARES + 1), weights=weights, method="inverted_cdf").tolist()


def fit_knots(times: np.ndarray, first_us: int, last_us: int) -> list[int]:
    """Both ends, and between them the times that cut the events into `SPANS` equal shares."""
    inside = times[(times >= first_us) & (times <= last_us)]
    cuts = np.quantile(inside, np.arange(1, SPANS) / SPANS, method="lower").tolist() if len(inside) else []
    return sorted({first_us, *cuts, last_us})


def fit_time_scales(range_us: int, times: np.ndarray | None) -> list[float]:
    """A generator's shortest and longest scale in seconds: the median gap between distinct times, and the range."""
    gaps = np.diff(np.unique(times[times != UNKNOWN_TIME])) if times is not None else ()
    return [float(np.median(gaps) if len(gaps) else range_us / 1e4) / SECOND_US, range_us / SECOND_US]


def common_tokens(corpus: datasets.Dataset, processor: TimestampProcessor, limit: int) -> np.ndarray:
    """The ids of the corpus's most frequent tokens, in ascending order."""
    counts = np.zeros(len(processor.tokenizer), dtype=np.int64)
    for chunk in tokenize_corpus(corpus, processor).data.column("input_ids").chunks:
        counts += np.bincount(chunk.flatten().to_numpy(), minlength=len(counts))
    counts[processor.separator_id] += len(corpus)
    return np.sort(np.argsort(-counts, kind="stable")[: min(limit, np.count_nonzero(counts))])


def calendar_cycles(range_us: int, times: np.ndarray | None = None) -> list[float]:
    """Day, week and year, less any that the range does not hold twice or in which the times never vary.

    A corpus of whole dates says nothing about noon, so a daily cycle would give noon an untrained encoding.
    """
    cycles = [CYCLE_SECONDS[name] for name in DEFAULT_CYCLES if range_us >= 2 * CYCLE_SECONDS[name] * SECOND_US]
    if times is None or not len(times):
        return cycles
    known = times[:: len(times) // 100_000 + 1]
    known = known[known != UNKNOWN_TIME]
    # Phases within about an hour a day of each other count as one, which allows for daylight saving time.
    return [s for s in cycles if abs(np.exp(2j * math.pi * (known / SECOND_US % s) / s).mean()) < 0.98]


def well_sampled(cycles: Sequence[float], range_us: int, times: np.ndarray) -> list[float]:
    """Those cycles that the times fill. With one address a year, the weekday would only be a name for the address."""
    distinct = len(np.unique(times))
    return [seconds for seconds in cycles if distinct >= min(TIMES_A_TURN * range_us / SECOND_US / seconds, MANY_TIMES)]


def fit_drift_turns(range_us: int, cycles_seconds: Sequence[float]) -> float:
    """Drift holds still outside the range. If it could stand in for a cycle, that would stop there too."""
    limits = [max(range_us / SECOND_US / period / DRIFT_SLOWER_BY, 1.0) for period in cycles_seconds]
    return min([TimestampConfig.drift_turns, *limits])


def search_cycles(
    times: np.ndarray, signals: np.ndarray, encoding_dim: int, calendar: Sequence[float] = ()
) -> list[float]:
    """Runs the period search, with room left in the bank for drift. A `calendar` cycle that it finds is made exact."""
    times = without_outliers(times)
    range_seconds = np.ptp(times[times != UNKNOWN_TIME]) / SECOND_US if (times != UNKNOWN_TIME).any() else 0

    def snapped(period: float) -> float:
        # Closer than the range can resolve, or a side band of a daily habit that changed over the years.
        return next((s for s in calendar if abs(s / period - 1) < max(0.2 * s / range_seconds, 1e-3)), period)

    limit = min(encoding_dim // 4 - len(calendar), MAX_FOUND_CYCLES)
    found = list(dict.fromkeys(map(snapped, find_periods(times, signals, limit))))
    logger.info(f"Period search: {', '.join(map(format_period, found)) or 'no cycle found'}.")
    return found


def wording_signals(corpus: datasets.Dataset, processor: TimestampProcessor) -> tuple[np.ndarray, np.ndarray]:
    """The times of a sample of events (n,), and which tokens each uses, hashed into a few channels (n, channels)."""
    rng = np.random.default_rng(0)
    rows = np.sort(rng.choice(len(corpus), min(len(corpus), SEARCH_EVENTS), replace=False))
    parts, start, size = [], 0, len(processor.tokenizer)
    for chunk in tokenize_corpus(corpus, processor).data.column("input_ids").chunks:
        inside = rows[slice(*np.searchsorted(rows, [start, start + len(chunk)]))] - start
        parts.append(pc.list_slice(chunk.take(inside), 0, SEARCH_TOKENS))
        start += len(chunk)
    tokens = pa.concat_arrays(parts)
    pairs = pc.unique(pc.add(pc.multiply(pc.list_parent_indices(tokens), size), tokens.flatten()))
    event, token = np.divmod(pairs.to_numpy(), size)
    channel, sign = rng.integers(SEARCH_CHANNELS, size=size), rng.choice([-1.0, 1.0], size)
    signals = np.bincount(event * SEARCH_CHANNELS + channel[token], sign[token], len(rows) * SEARCH_CHANNELS)
    lengths = np.maximum(np.bincount(event, minlength=len(rows)), 1)
    return corpus_times(corpus)[rows], signals.reshape(len(rows), -1) / np.sqrt(lengths)[:, None]


def parse_length(length: Any, role: str) -> float:
    """The seconds in a length of time: a name such as "week", a count of those ("20 years"), seconds or a timedelta."""
    try:
        if named := re.fullmatch(rf"(.*?) *({'|'.join(CYCLE_SECONDS)})s?", str(length)):
            seconds = float(named[1] or 1) * CYCLE_SECONDS[named[2]]
        else:
            seconds = float(length.total_seconds() if hasattr(length, "total_seconds") else length)
    except (TypeError, ValueError):
        seconds = math.nan
    if not 1e-5 <= seconds < 1e12:
        raise ValueError(
            f"The {role} {length!r} is neither a number of seconds nor one of {', '.join(CYCLE_SECONDS)}, alone or "
            'after a count, as in "11 days".'
        )
    return seconds


def parse_cycles(cycles: Sequence[Any]) -> list[float]:
    return [parse_length(cycle, "cycle") for cycle in ([cycles] if isinstance(cycles, str) else cycles)]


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
    return list(dict.fromkeys(name for name in map(as_name, sources) if name is not None))
