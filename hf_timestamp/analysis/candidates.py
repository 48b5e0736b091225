"""The candidate dates at which a text is scored, their prior, and the coarse-to-fine search among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

from ..modeling.clock import SECOND_US, UNKNOWN_TIME
from ..modeling.configuration_timestamp import TimestampConfig

CELLS, COARSE_STRIDE, REFINED_PEAKS = 129, 8, 4
TRIED_TIMES = 4099  # a prime, so that the tries fall in step with no cycle
EVEN_SHARE = 0.02  # of the prior, so that no date is impossible


def _share_before(times: np.ndarray, quantiles_us: Sequence[int]) -> np.ndarray:
    """The prior probability before each time. It follows the events, and goes on at its mean rate outside them."""
    shares = pd.Series(np.linspace(0, 1, len(quantiles_us))).groupby(np.array(quantiles_us)).mean()
    shares.iloc[[0, -1]] = 0, 1
    even = (times - quantiles_us[0]) / (quantiles_us[-1] - quantiles_us[0])
    by_events = np.interp(times, shares.index, shares) + even - even.clip(0, 1)
    return (1 - EVEN_SHARE) * by_events + EVEN_SHARE * even


def _edges(first: int, last: int, quantiles_us: Sequence[int]) -> np.ndarray:
    """Equal steps on a clock that is half calendar and half prior, so that the busy years have finer cells."""
    corners = np.unique([first, last, *(time for time in quantiles_us if first < time < last)])
    prior = _share_before(corners, quantiles_us)
    clock = (corners - first) / (last - first) + (prior - prior[0]) / (prior[-1] - prior[0])
    inner = np.interp(np.linspace(0, 2, CELLS + 1)[1:-1], clock, corners - first)
    return np.concatenate([[first], first + inner.astype(np.int64), [last]])


@dataclass(frozen=True)
class Candidates:
    """Cells of time.

    Attributes:
        edges: int64 microseconds (cells + 1,).
        times: The time that stands for each cell.
        log_prior: That of each cell, up to a constant.
        stride: The search starts on every `stride`th cell.
    """

    edges: np.ndarray
    times: np.ndarray
    log_prior: np.ndarray
    stride: int

    @classmethod
    def of(cls, config: TimestampConfig, ends: Sequence[int] = (), quantiles_us: Sequence[int] = ()) -> "Candidates":
        """Cells over the training range, or between two `ends`.

        Args:
            quantiles_us: Of the times at which texts get written. By default, those of the training events.
        """
        first, last = ends or config.time_range_us
        if not UNKNOWN_TIME < first <= last - CELLS:
            raise ValueError("The dates to search between must be the first time, and then a later one.")
        # Format 1 has no quantiles, but each of its knots ends an equal share of the events of one run.
        knots = sorted({*config.knots_us, *config.time_range_us})
        quantiles_us = next(each for each in (quantiles_us, config.quantiles_us, knots) if len(set(each)) > 1)
        edges = _edges(first, last, quantiles_us)
        widths, periods = np.diff(edges), np.array(config.cycles_seconds) * SECOND_US
        width = np.median(widths)
        # A cycle that fits in a cell would add a different stray term to each, so all get a training event's phase.
        tries = edges[:-1, None] + (np.arange(TRIED_TIMES) / TRIED_TIMES * widths[:, None]).astype(np.int64)
        anchor = config.knots_us[len(config.knots_us) // 2] if config.knots_us else config.origin_us
        fit = np.cos(2 * np.pi * (tries - anchor)[..., None] / periods[periods <= width]).sum(-1)
        times = tries[np.arange(CELLS), (fit - np.linspace(-0.1, 0.1, TRIED_TIMES) ** 2).argmax(-1)]
        # A slower cycle must be met at least three times a turn, or the coarse pass would miss its peaks.
        stride = min([COARSE_STRIDE, *(periods[periods > width] / width / 3)])
        log_prior = np.log(np.diff(_share_before(edges, quantiles_us)).clip(min=1e-300))
        return cls(edges, times, log_prior, 2 ** int(np.log2(max(stride, 1))))

    def search(self, score: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Each cell's score. The stride is halved around the likeliest cells, and the others are interpolated.

        Args:
            score: Gives a log-likelihood for each of a batch of times.
        """
        cells, stride = np.arange(0, CELLS, self.stride), self.stride
        scores = score(self.times[cells])
        while stride := stride // 2:
            best = cells[np.argsort(-scores - self.log_prior[cells], kind="stable")[:REFINED_PEAKS]]
            new = np.intersect1d(np.concatenate([best - stride, best + stride]), np.arange(CELLS))
            cells, scores = np.append(cells, new), np.append(scores, score(self.times[new]))
        return np.interp(np.arange(CELLS), np.sort(cells), scores[np.argsort(cells)])

    def probabilities(self, log_likelihoods: Any, temperature: float) -> np.ndarray:
        """Bayes' rule over the cells, which are the last dimension."""
        return softmax(np.asarray(log_likelihoods) / temperature + self.log_prior, axis=-1)

    def quantiles(self, probabilities: np.ndarray, shares: Any) -> np.ndarray:
        """The times, in int64 microseconds, before which those shares of the probability lie."""
        return np.interp(shares, np.append(0, probabilities.cumsum()), self.edges).astype(np.int64)
