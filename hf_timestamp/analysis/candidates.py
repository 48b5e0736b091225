"""The candidate dates at which a text is scored, and the coarse-to-fine search among them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..modeling.clock import SECOND_US, UNKNOWN_TIME
from ..modeling.configuration_timestamp import TimestampConfig
from ..modeling.times import TimeFormat, parse_times

CELLS, COARSE_STRIDE, REFINED_PEAKS = 129, 8, 4
TRIED_TIMES = 4099  # a prime, so that the tries fall in step with no cycle


@dataclass(frozen=True)
class Candidates:
    """Equal cells of time.

    Attributes:
        edges: int64 microseconds (cells + 1,).
        times: The time that stands for each cell.
        stride: The search starts on every `stride`th cell.
    """

    edges: np.ndarray
    times: np.ndarray
    stride: int

    @classmethod
    def of(cls, config: TimestampConfig, between: Any = None, **time_format: Any) -> "Candidates":
        """Cells over the training range, or `between` two times."""
        ends = config.time_range_us
        if between is not None:
            ends = parse_times([[] if isinstance(between, str) else between], TimeFormat(**time_format)).tolist()
        if len(ends) != 2 or not UNKNOWN_TIME < ends[0] <= ends[1] - CELLS:
            raise ValueError(f"The dates to search between are {between!r}. Give the first time, and then a later one.")
        edges = np.array([ends[0] + (ends[1] - ends[0]) * cell // CELLS for cell in range(CELLS + 1)])
        width, periods = (ends[1] - ends[0]) // CELLS, np.array(config.cycles_seconds) * SECOND_US
        # A cycle that fits in a cell would add a different stray term to each, so all get a training event's phase.
        tries = edges[:-1, None] + (np.arange(TRIED_TIMES) / TRIED_TIMES * width).astype(np.int64)
        anchor = config.knots_us[len(config.knots_us) // 2] if config.knots_us else config.origin_us
        fit = np.cos(2 * np.pi * (tries - anchor)[..., None] / periods[periods <= width]).sum(-1)
        times = tries[np.arange(CELLS), (fit - np.linspace(-0.1, 0.1, TRIED_TIMES) ** 2).argmax(-1)]
        # A slower cycle must be met at least three times a turn, or the coarse pass would miss its peaks.
        stride = min([COARSE_STRIDE, *(periods[periods > width] / width / 3)])
        return cls(edges, times, 2 ** int(np.log2(max(stride, 1))))

    def search(self, score: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Each cell's score. The stride is halved around the best cells, and the others are interpolated.

        Args:
            score: Gives a log-likelihood for each of a batch of times.
        """
        cells, stride = np.arange(0, CELLS, self.stride), self.stride
        scores = score(self.times[cells])
        while stride := stride // 2:
            best = cells[np.argsort(-scores, kind="stable")[:REFINED_PEAKS]]
            new = np.intersect1d(np.concatenate([best - stride, best + stride]), np.arange(CELLS))
            cells, scores = np.append(cells, new), np.append(scores, score(self.times[new]))
        return np.interp(np.arange(CELLS), np.sort(cells), scores[np.argsort(cells)])

    def quantiles(self, probabilities: np.ndarray, shares: Any) -> np.ndarray:
        """The times, in int64 microseconds, before which those shares of the probability lie."""
        return np.interp(shares, np.append(0, probabilities.cumsum()), self.edges).astype(np.int64)
