"""Which pieces of text share a context. A piece is an event, or a part of one that is too long for a context."""

from dataclasses import dataclass

import numpy as np

SAMPLINGS = ("consecutive", "single", "random", "log_uniform")


@dataclass(frozen=True)
class Pieces:
    """Pieces in order of stream, then time.

    Attributes:
        event: The corpus row of each piece.
        offset: The index of its first token in that event.
        cost: The tokens that all earlier pieces take, separators included; one longer than the others.
        stream_starts: The first piece of each stream, then the number of pieces.
        budget: The tokens that a context has for its pieces.
    """

    event: np.ndarray
    offset: np.ndarray
    cost: np.ndarray
    stream_starts: np.ndarray
    budget: int

    @classmethod
    def cut(cls, lengths: np.ndarray, times: np.ndarray, streams: np.ndarray, budget: int) -> "Pieces":
        event, room = np.lexsort((times, streams)).astype(np.int32), budget - 1
        offset = np.zeros(len(event), dtype=np.int32)
        if lengths.max() > room:
            counts = np.maximum(-(-lengths[event] // room), 1)
            event = np.repeat(event, counts)
            offset = ((np.arange(len(event)) - np.repeat(np.cumsum(counts) - counts, counts)) * room).astype(np.int32)
        cost = np.append(0, np.cumsum(np.minimum(lengths[event] - offset, room) + 1, dtype=np.int64))
        changes = np.flatnonzero(np.diff(streams[event])) + 1
        return cls(event, offset, cost, np.concatenate([[0], changes, [len(event)]]), budget)

    def stream_of(self, piece: int) -> tuple[int, int]:
        number = np.searchsorted(self.stream_starts, piece, side="right")
        return int(self.stream_starts[number - 1]), int(self.stream_starts[number])

    def size(self, pieces: np.ndarray) -> np.ndarray:
        return self.cost[pieces + 1] - self.cost[pieces]

    def fitting(self, ranked: np.ndarray) -> np.ndarray:
        """The first distinct pieces of `ranked` that fit one context, in order of time."""
        ranked = ranked[np.sort(np.unique(ranked, return_index=True)[1])]
        return np.sort(ranked[np.cumsum(self.size(ranked)) <= self.budget])


def consecutive_starts(pieces: Pieces) -> np.ndarray:
    """The first piece of each context, then the number of pieces, when contexts are filled in order."""
    ends = np.searchsorted(pieces.cost, pieces.cost[:-1] + pieces.budget, side="right").astype(np.int32) - 1
    np.minimum(ends, np.repeat(pieces.stream_starts[1:].astype(np.int32), np.diff(pieces.stream_starts)), out=ends)
    starts, following = [0], ends.data
    while starts[-1] < len(ends):
        starts.append(following[starts[-1]])
    return np.array(starts)


def random_context(pieces: Pieces, target: int, rng: np.random.Generator) -> np.ndarray:
    """Paper 002: the target, one recent event, and random earlier events of its stream."""
    first, _ = pieces.stream_of(target)
    earlier = rng.integers(first, max(target, first + 1), pieces.budget)
    return pieces.fitting(np.concatenate([[target, max(target - 1, first)], earlier]))


def log_uniform_span(pieces: Pieces, times: np.ndarray, target: int, rng: np.random.Generator) -> np.ndarray:
    """Paper 000: events at evenly placed times in a span around the target.

    The span's length is log-uniform, from what one context of consecutive events covers up to the whole stream.
    """
    first, end = pieces.stream_of(target)
    stream = times[first:end]
    count = min(max(pieces.budget * (end - first) // int(pieces.cost[end] - pieces.cost[first]), 1), end - first)
    whole = int(stream[-1] - stream[0])
    if count == 1 or whole == 0:
        return random_context(pieces, target, rng)
    span = int(whole * (count / (end - first)) ** rng.random())
    start = np.clip(times[target] - int(span * rng.random()), stream[0], stream[-1] - span)
    marks = start + np.linspace(0, span, count).astype(np.int64)
    # Of several events at one time, any may be drawn.
    found = stream[np.minimum(np.searchsorted(stream, marks), len(stream) - 1)]
    chosen = rng.integers(np.searchsorted(stream, found), np.searchsorted(stream, found, side="right"))
    return pieces.fitting(first + rng.permutation(chosen))
