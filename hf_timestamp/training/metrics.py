"""Figures from scored predictions, and how sure we can be of their differences."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.metrics import roc_auc_score

CALIBRATION_BINS = 15
RESAMPLES = 2000


def calibration_error(scores: pd.DataFrame) -> float:
    """The expected gap between a confidence and how often it proves right."""
    bins = (scores.confidence * CALIBRATION_BINS).astype(int).clip(upper=CALIBRATION_BINS - 1)
    return float((scores.confidence - scores.outcome).groupby(bins).sum().abs().sum() / len(scores))


def label_metrics(scores: pd.DataFrame, names: Sequence[str]) -> dict[str, dict[str, float | None]]:
    """For each label, the loss over the entropy of its own rate (NE), and the AUC. None where it never varies."""
    found: dict[str, dict[str, float | None]] = {}
    for number, name in enumerate(names):
        rows = scores[scores.label == number]
        found[name] = {"ne": None, "auc": None}
        if 0 < (rate := rows.outcome.mean()) < 1:
            entropy = special.entr(rate) + special.entr(1 - rate)
            found[name] = {"ne": rows.loss.mean() / entropy, "auc": roc_auc_score(rows.outcome, rows.confidence)}
    return found


def mean_and_spread(values: Iterable[float | None], digits: str) -> str:
    """The mean ± the standard deviation of the values that are not None, each in the format `digits`, such as ".3f"."""
    known = [value for value in values if value is not None]
    if not known:
        return "n/a"
    mean = f"{np.mean(known):{digits}}"
    return mean if len(known) == 1 else f"{mean} ± {np.std(known, ddof=1):{digits}}"


def paired_difference(differences: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
    """One arm's loss minus another's, with a 95% interval over timelines and seeds.

    Args:
        differences: Of the summed losses (seeds, timelines).
        counts: The predictions in each timeline (timelines,).
    """
    by_seed = differences.sum(axis=1) / counts.sum()
    by_timeline = differences.mean(axis=0)
    difference = float(by_seed.mean())
    if min(differences.shape) < 2:
        lacking = "seeds" if len(by_seed) < 2 else "timelines"
        return {"difference": difference, "interval": None, "verdict": f"no clear difference (too few {lacking})"}
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(counts), size=len(counts)) for _ in range(RESAMPLES))
    timeline_error = np.std([by_timeline[draw].sum() / max(counts[draw].sum(), 1) for draw in draws])
    # Resampling three seeds would understate their spread by half, so each part takes Student's t.
    timeline_margin = stats.t.ppf(0.975, len(counts) - 1) * timeline_error
    seed_margin = stats.t.ppf(0.975, len(by_seed) - 1) * stats.sem(by_seed)
    margin = float(np.hypot(timeline_margin, seed_margin))
    verdict = "no clear difference"
    if abs(difference) > margin:
        verdict = "better" if difference < 0 else "worse"
    return {"difference": difference, "interval": [difference - margin, difference + margin], "verdict": verdict}
