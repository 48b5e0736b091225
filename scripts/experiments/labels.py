"""Labels for each event of a stream, from the text, the time and the labels of the events before it."""

from typing import Any

import numpy as np
import pandas as pd

from hf_timestamp import load_corpus
from hf_timestamp.modeling.hub import markdown_table
from hf_timestamp.settings import COMPARE_SETTINGS, RunSettings
from hf_timestamp.training.comparison import Arm, ComparisonConfig, comparison_splits, train_arm
from hf_timestamp.training.evaluation import score_contexts
from hf_timestamp.training.metrics import label_metrics, mean_and_spread, paired_difference

from . import habits
from .jobs import SEEDS, TUNING_SEED, Runner, scratch_arguments

MODEL = "EleutherAI/pythia-14m"
STEPS = 300
COMMIT_LABELS = ("y_tests", "y_lib", "y_changelog", "y_guides", "y_activerecord")
# Each of the four baselines tries three values of the rate that is most its own.
BACKBONE_RATES = (1e-4, 3e-4, 1e-3)
TRIALS = {
    "ordinal": [{"learning_rate": rate} for rate in BACKBONE_RATES],
    "fixed_rotation": [{"learning_rate": rate} for rate in BACKBONE_RATES],
    "embedding": [{"time_learning_rate": rate} for rate in (1e-3, 3e-3, 1e-2)],
    "rotation": [{"angle_learning_rate": rate} for rate in (1e-4, 1e-3, 1e-2)],
}
ARMS = (*TRIALS, "both")


def labels_run(
    data: str | None, arm: str, seed: int, learning_rate: float, steps: int = STEPS, **rates: float
) -> dict[str, Any]:
    """Each split's mean NE, and its timelines' summed losses in units of NE. Without `data`, the task is the habits."""
    if data is None:
        labels = ("clicked",)
        settings = RunSettings(context_length=128, cycles=["day", "week"], **rates)
        feeds = {name: habits.feed(count, number) for number, (name, count) in enumerate(habits.READERS.items())}
        splits = {name: load_corpus(feed, stream="reader", labels=labels) for name, feed in feeds.items()}
    else:
        labels = COMMIT_LABELS
        settings = RunSettings(context_length=256, **COMPARE_SETTINGS | rates)
        splits = comparison_splits(load_corpus(data, labels=labels), settings, validate=False)
    with scratch_arguments(max_steps=steps, learning_rate=learning_rate) as args:
        trainer, scored = train_arm(ComparisonConfig(MODEL, splits, settings, args, labels), Arm(arm, False), seed)
    results = {}
    for name, contexts in scored.items():
        if (name == "validation") != (seed == TUNING_SEED):
            continue
        scores = score_contexts(trainer.model, contexts, None, 0)
        ne = np.array([each["ne"] for each in label_metrics(scores, labels).values()])
        entropies = scores.groupby("label").loss.mean().to_numpy() / ne
        timelines = (scores.loss / entropies[scores.label]).groupby(scores.context).agg(["sum", "count"])
        results |= {name: ne.mean(), f"{name} sums": list(timelines["sum"]), f"{name} counts": list(timelines["count"])}
    return results


def _tune(runner: Runner, data: str | None) -> tuple[dict[str, dict[str, float]], str]:
    """Each arm's best rates on the validation split, and a table of the trials. The backbone's is that of `ordinal`."""
    best: dict[str, dict[str, float]] = {}
    rows = []
    for arm, trials in TRIALS.items():
        shared = {"data": data, "arm": arm, "seed": TUNING_SEED} | best.get("ordinal", {})
        scores = runner.run(labels_run, (({}, shared | trial) for trial in trials)).validation
        best[arm] = best.get("ordinal", {}) | trials[scores.argmin()]
        cells = [
            f"{rate:g}: {score:.3f}" for trial, score in zip(trials, scores, strict=True) for rate in trial.values()
        ]
        rows.append([arm, *trials[0], ", ".join(cells)])
    best["both"] = best["embedding"] | best["rotation"]
    return best, markdown_table(["arm", "rate", "validation NE"], rows)


def _against(runs: pd.DataFrame, arm: str, other: str, split: str) -> str:
    """The change in NE as a share of the other arm's, with its 95% interval."""
    ours, theirs = (runs[runs.arm == name] for name in (arm, other))
    sums = [np.array(list(each[f"{split} sums"])) for each in (ours, theirs)]
    found = paired_difference(sums[0] - sums[1], np.array(ours[f"{split} counts"].iloc[0]))
    shares = np.array([found["difference"], *(found["interval"] or (np.nan, np.nan))]) / theirs[split].mean()
    return "{:+.1%} ({:+.1%} to {:+.1%})".format(*shares)


def labels_tables(runner: Runner, data: str | None = None) -> str:
    best, trials = _tune(runner, data)
    jobs = (({"arm": arm}, {"data": data, "arm": arm, "seed": seed} | best[arm]) for seed in SEEDS for arm in ARMS)
    runs = runner.run(labels_run, jobs)
    rows = []
    for split in runs.columns.intersection(["heldout", "future"]):
        for arm in ARMS:
            changes = [_against(runs, arm, other, split) if other != arm else "" for other in ("ordinal", "both")]
            rows.append([split, arm, mean_and_spread(runs[runs.arm == arm][split], ".3f"), *changes])
    return f"{trials}\n\n{markdown_table(['split', 'arm', 'NE', 'against ordinal', 'against both'], rows)}"
