"""One arm of a comparison, and one run of it."""

import tempfile
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas as pd
from transformers import TrainingArguments, set_seed

from ..data.prefix import PrefixDataset
from ..data.timelines import TimelineDataset
from ..modeling import TimestampForEventLabels, TimestampProcessor
from ..modeling.clock import UNKNOWN_TIME
from ..modeling.instants import format_time
from .conversion import add_timestamps
from .evaluation import fit_context, scored_sampling
from .metrics import calibration_error, label_metrics
from .recipe import CAUSAL, Recipe, choose_trainable
from .scoring import score_contexts
from .trainer import TimestampTrainer

PERIODS = 6


@dataclass(frozen=True)
class Arm:
    """A way to give a model time. `date_format` writes the date as text; `shuffled` pairs texts with wrong dates."""

    mode: str
    sources: bool
    date_format: str | None = None
    shuffled: bool = False
    generator: str | None = None


def plan_arms(names: Sequence[str], shuffled: Sequence[str], triplet: str | None, sources: bool) -> dict[str, Arm]:
    """The arms by name. The prefix's format is "" until it is chosen. `triplet` is the mode of that ablation."""

    def named(name: str) -> Arm:
        if name.startswith("generator_"):
            return Arm("ordinal", sources, generator=name.removeprefix("generator_"))
        return Arm("ordinal", sources, "") if name == "text_prefix" else Arm(name, sources)

    arms = {name: named(name) for name in (*names, *shuffled)}
    arms |= {f"{name}_shuffled": replace(arms[name], shuffled=True) for name in shuffled}
    if triplet is not None:
        if not sources or triplet == "ordinal":
            raise ValueError("--triplet needs a --source-column, and a --mode that uses time.")
        arms |= {"content": Arm("ordinal", False), "content_time": Arm(triplet, False)}
        arms |= {"content_source": Arm("ordinal", True), "content_time_source": Arm(triplet, True)}
    return arms


@dataclass
class Setting:
    """What every run of a comparison shares."""

    model: str
    splits: dict[str, datasets.Dataset]
    recipe: Recipe
    args: TrainingArguments
    labels: Sequence[str]
    max_eval_contexts: int | None


def _contexts(arm: Arm, corpus: datasets.Dataset, processor: TimestampProcessor, **options: Any) -> TimelineDataset:
    if arm.date_format is None:
        contexts = TimelineDataset(corpus, processor, **options)
    else:
        contexts = PrefixDataset(corpus, processor, date_format=arm.date_format, **options)
    return contexts.shuffled(options["seed"]) if arm.shuffled else contexts


def _summarise(scores: pd.DataFrame, contexts: TimelineDataset, labels: Sequence[str]) -> dict[str, Any]:
    if scores.empty:
        raise ValueError("A split has nothing to score. Raise --heldout-fraction and --future-fraction.")
    first = contexts.starts[scores.context]
    # The contexts of one long document count as one timeline, since they are far from independent.
    timelines = scores.loss.groupby(contexts.pieces.event[first]).agg(["sum", "count"])
    times = contexts.times[first]
    edges = np.unique(np.quantile(times[times != UNKNOWN_TIME], np.arange(PERIODS) / PERIODS, method="lower"))
    periods = scores.loss.groupby(edges[np.searchsorted(edges, times, side="right") - 1]).mean()
    return {
        "loss": scores.loss.mean(),
        "calibration_error": calibration_error(scores),
        "loss_by_period": {format_time(start): periods[start] for start in periods.index},
        "timeline_losses": timelines["sum"].tolist(),
        "timeline_counts": timelines["count"].tolist(),
        "labels": label_metrics(scores, labels),
    }


def train_arm(setting: Setting, arm: Arm, seed: int) -> tuple[TimestampTrainer, dict[str, TimelineDataset]]:
    """The finished trainer, and the other splits' contexts. The seed alone fixes which events come in which order."""
    recipe, train = setting.recipe, setting.splits["train"]
    conversion: dict[str, Any] = recipe.conversion | {"mode": arm.mode, "generator": arm.generator}
    conversion |= {} if arm.sources else {"sources": []}
    with setting.args.main_process_first(desc="preparing"):
        set_seed(seed)
        model, processor = add_timestamps(setting.model, corpus=train, **(CAUSAL | conversion))
        shared: dict[str, Any] = {"context_length": fit_context(model, recipe.context_length), "seed": seed}
        contexts = _contexts(arm, train, processor, sampling=recipe.sampling, dropout=recipe.time_dropout, **shared)
        scored = {
            name: _contexts(arm, part, processor, sampling=scored_sampling(recipe.sampling), dropout=0, **shared)
            for name, part in setting.splits.items()
            if name != "train"
        }
    if arm.date_format is not None:
        for part in (contexts, *scored.values()):
            fullest = np.argsort(np.diff(part.starts))[-20:]
            _fit_prefixes(model, max(len(part[index]["input_ids"]) for index in fullest))
    if setting.labels:
        model = TimestampForEventLabels.from_language_model(model, setting.labels)
    model = choose_trainable(model, recipe)

    with tempfile.TemporaryDirectory() as scratch:
        args = copy(setting.args)
        args.output_dir, args.seed, args.data_seed = scratch, seed, seed
        trainer = TimestampTrainer(
            model=model,
            args=args,
            train_dataset=contexts,
            processing_class=processor,
            time_learning_rate=recipe.time_learning_rate,
            sampled_tokens=recipe.sampled_tokens,
        )
        trainer.train()
    return trainer, scored


def text_tokens(trainer: TimestampTrainer) -> int:
    """About how many tokens of the events themselves were trained on."""
    return round(trainer.state.epoch * int(trainer.train_dataset.pieces.cost[-1]))


def run_arm(setting: Setting, arm: Arm, seed: int, model_folder: Path | None) -> dict[str, Any]:
    """Trains one arm with one seed, and scores it."""
    trainer, scored = train_arm(setting, arm, seed)
    model, logs = trainer.model, trainer.state.log_history
    if model_folder is not None:
        trainer.save_model(str(model_folder))
    if arm.date_format is None:
        del scored["validation"]  # it serves only to choose the prefix's format
    added = model.time_channel.num_parameters()
    return {
        "added_parameters": added,
        "parameter_overhead": added / (model.num_parameters() - added),
        "text_tokens": text_tokens(trainer),
        "text_tokens_per_second": text_tokens(trainer) / logs[-1]["train_runtime"],
        "lambda": {log["step"]: log["lambda"] for log in logs if "lambda" in log},
        "splits": {
            name: _summarise(score_contexts(model, part, setting.max_eval_contexts, 0), part, setting.labels)
            for name, part in scored.items()
        },
    }


def _fit_prefixes(model: Any, length: int) -> None:
    try:
        fit_context(model, length)
    except ValueError as error:
        raise ValueError(f"With the dates written in, a context is too long. {error} Lower --context-length.") from None
