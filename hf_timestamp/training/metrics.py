"""Figures from scored predictions, and how sure we can be of their differences."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.metrics import f1_score, roc_auc_score

CALIBRATION_BINS = 15
RESAMPLES = 2000
USUAL_SEEDS, MOST_SEEDS = 3, 30


def calibration_error(scores: pd.DataFrame) -> float:
    """The expected gap between a confidence and how often it proves right."""
    bins = (scores.confidence * CALIBRATION_BINS).astype(int).clip(upper=CALIBRATION_BINS - 1)
    return float((scores.confidence - scores.outcome).groupby(bins).sum().abs().sum() / len(scores))


def accuracy(truth: np.ndarray, predicted: np.ndarray) -> float:
    """The share of right answers."""
    return float(np.mean(truth == predicted))


def macro_f1(truth: np.ndarray, predicted: np.ndarray) -> float:
    """scikit-learn's, for class numbers. Its checks would take most of the time of a bootstrap."""
    size = max(truth.max(), predicted.max()) + 1
    right = np.bincount(truth[truth == predicted], minlength=size)
    named = np.bincount(truth, minlength=size) + np.bincount(predicted, minlength=size)
    return float(np.mean(2 * right[named > 0] / named[named > 0]))


CLASS_METRICS = {"accuracy": accuracy, "macro_f1": macro_f1}


def answer_metrics(scores: pd.DataFrame) -> dict[str, float]:
    """The accuracy, macro F1 and calibration of scored classes, or of yes-or-no labels with "yes" from 50% on."""
    if "predicted" in scores:
        truth, predicted = scores.truth.to_numpy(), scores.predicted.to_numpy()
        found = {name: metric(truth, predicted) for name, metric in CLASS_METRICS.items()}
    else:
        answers = scores.assign(truth=scores.outcome > 0, predicted=scores.confidence >= 0.5)
        by_label = [f1_score(part.truth, part.predicted, zero_division=1.0) for _, part in answers.groupby("label")]
        found = {"accuracy": accuracy(answers.truth, answers.predicted), "macro_f1": float(np.mean(by_label))}
    return found | {"calibration_error": calibration_error(scores)}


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


def mean_margin(values: np.ndarray, count: int | None = None) -> float:
    """Half the 95% interval of the mean of the `values`, or of `count` values that vary as they do."""
    count = count or len(values)
    return float(stats.t.ppf(0.975, count - 1) * np.std(values, ddof=1) / count**0.5)


def _margin(by_seed: np.ndarray, resampled: Sequence[float], num_units: int, num_seeds: int | None = None) -> float:
    """Half a 95% interval. Resampling three seeds would understate their spread by half, so each part takes a t."""
    unit_margin = stats.t.ppf(0.975, num_units - 1) * np.std(resampled)
    return float(np.hypot(unit_margin, mean_margin(by_seed, num_seeds)))


def _draws(num_units: int) -> Iterable[np.ndarray]:
    rng = np.random.default_rng(0)
    return (rng.integers(num_units, size=num_units) for _ in range(RESAMPLES))


def class_estimate(
    metric: Callable[..., float], truth: np.ndarray, predicted: np.ndarray, rival: np.ndarray | None = None
) -> dict[str, Any]:
    """An arm's metric, less any `rival`'s, with a 95% interval over events and seeds.

    Args:
        metric: One of `CLASS_METRICS`.
        truth: The class of each event (events,).
        predicted, rival: Each arm's classes (seeds, events).
    """

    def by_seed(events: Any) -> np.ndarray:
        ours = np.array([metric(truth[events], classes[events]) for classes in predicted])
        return ours if rival is None else ours - [metric(truth[events], classes[events]) for classes in rival]

    whole = by_seed(slice(None))
    if min(predicted.shape) < 2:
        return {"value": float(whole.mean()), "interval": None}
    margin = _margin(whole, [by_seed(draw).mean() for draw in _draws(len(truth))], len(truth))
    value, lowest = float(whole.mean()), 0.0 if rival is None else -1.0
    return {"value": value, "interval": [max(value - margin, lowest), min(value + margin, 1.0)]}


def paired_difference(differences: np.ndarray, counts: np.ndarray) -> dict[str, Any]:
    """One arm's loss minus another's, with a 95% interval over timelines and seeds.

    Args:
        differences: Of the summed losses (seeds, timelines).
        counts: The predictions in each timeline (timelines,).

    Returns:
        The `difference`, its `interval` and a `verdict`. Where that is unclear, `more_seeds` says about how many more
        would settle it, and is None if more seeds alone would not.
    """
    by_seed = differences.sum(axis=1) / counts.sum()
    by_timeline = differences.mean(axis=0)
    difference = float(by_seed.mean())
    if min(differences.shape) < 2:
        lacking = "seeds" if len(by_seed) < 2 else "timelines"
        verdict = f"no clear difference (too few {lacking})"
        more_seeds = USUAL_SEEDS - 1 if len(counts) > 1 and difference else None
        return {"difference": difference, "interval": None, "verdict": verdict, "more_seeds": more_seeds}
    resampled = [by_timeline[draw].sum() / max(counts[draw].sum(), 1) for draw in _draws(len(counts))]
    margin = _margin(by_seed, resampled, len(counts))
    if abs(difference) > margin:
        verdict, more_seeds = "better" if difference < 0 else "worse", None
    else:
        tried = range(len(by_seed) + 1, MOST_SEEDS + 1)
        enough = (total for total in tried if abs(difference) > _margin(by_seed, resampled, len(counts), total))
        verdict, more_seeds = "no clear difference", next((total - len(by_seed) for total in enough), None)
    interval = [difference - margin, difference + margin]
    return {"difference": difference, "interval": interval, "verdict": verdict, "more_seeds": more_seeds}
