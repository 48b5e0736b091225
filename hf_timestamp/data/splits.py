"""Splits a corpus by time."""

from contextlib import ExitStack

import datasets
import numpy as np

from ..modeling.clock import UNKNOWN_TIME
from .store import corpus_times, open_store, read_batches

SPLITS = ("train", "heldout", "future")


def assign_splits(times: np.ndarray, heldout: float, future: float, spans: int) -> np.ndarray:
    """Each event's index in `SPLITS`. It depends on the event's time alone, so equal times stay together."""
    if min(heldout, future) < 0 or heldout + future >= 1 or spans < 1:
        raise ValueError(
            f"The held-out and future fractions are {heldout} and {future}, over {spans} spans. The fractions must not "
            "be negative and must add up to less than 1, and there must be a span."
        )
    known = times != UNKNOWN_TIME
    distinct, counts = np.unique(times[known], return_counts=True)
    place = (np.cumsum(counts) - counts / 2) / known.sum()  # the share of events that came earlier
    in_span = np.abs(place / (1 - future) * spans % 1 - 0.5) < heldout / (1 - future) / 2
    split = np.where(place > 1 - future, 2, in_span).astype(np.int8)
    # Both ends of the range are trained on, so held-out spans lie inside it, and the range is never a single time.
    split[:1] = split[max(int((split != 2).sum()), 2) - 1 :][:1] = 0
    changes = np.flatnonzero(np.diff(split, prepend=-1))
    return np.append(0, split[changes]).astype(np.int8)[np.searchsorted(distinct[changes], times, side="right")]


def split_corpus(
    corpus: datasets.Dataset, heldout: float = 0.05, future: float = 0.05, spans: int = 10
) -> datasets.DatasetDict:
    """Splits into `train`, `heldout` and `future`. Events with no time are trained on.

    Args:
        heldout: The share of the events that lies in `spans` evenly spread stretches inside the training range.
        future: The share of the events that comes after every training event.
    """
    split = assign_splits(corpus_times(corpus), heldout, future, spans)
    with ExitStack() as stack:
        stores = [stack.enter_context(open_store(corpus.data.schema)) for _ in SPLITS]
        start = 0
        for batch in read_batches(corpus):
            part = split[start : (start := start + len(batch))]
            for number, store in enumerate(stores):
                store.write(batch.filter(part == number))
        return datasets.DatasetDict({name: store.finish() for name, store in zip(SPLITS, stores, strict=True)})
