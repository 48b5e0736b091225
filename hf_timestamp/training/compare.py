"""The comparison: every arm on the same events, with each finished run kept."""

import hashlib
import json
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from accelerate.utils import broadcast_object_list
from transformers.utils import cached_file

from ..data.corpus import describe
from ..data.splits import split_corpus
from .arms import Arm, Setting, run_arm
from .metrics import paired_difference
from .recipe import Recipe
from .records import read_record, write_record

logger = logging.getLogger(__name__)

TEST_SPLITS = ("heldout", "future")
TEST_FRACTION = 0.05
VALIDATION_FRACTION, VALIDATION_SPANS = 0.05, 7
_NO_EFFECT = ("output_dir", "seed", "data_seed", "run_name", "disable_tqdm", "local_rank", "hub_token")


def make_splits(corpus: datasets.Dataset, recipe: Recipe, validate: bool) -> dict[str, datasets.Dataset]:
    """Train, validation, held-out and future. With `validate`, the last two are cut from the training events too."""
    heldout = TEST_FRACTION if recipe.heldout_fraction is None else recipe.heldout_fraction
    future = TEST_FRACTION if recipe.future_fraction is None else recipe.future_fraction
    splits = split_corpus(corpus, heldout, future)
    if validate:
        splits = split_corpus(splits["train"], heldout, future, spans=9)
    inner = split_corpus(splits["train"], VALIDATION_FRACTION, 0, VALIDATION_SPANS)
    found = {"train": inner["train"], "validation": inner["heldout"]} | {name: splits[name] for name in TEST_SPLITS}
    for name, part in found.items():
        logger.info(f"  {name}: {describe(part)}")
        if not len(part):
            raise ValueError(f"The {name} split is empty. A comparison needs more distinct times, or larger fractions.")
    return found


def _fingerprint(setting: Setting) -> str:
    """Of everything but the arm and the seed that a result depends on, this package's code included."""
    # A Hub model's folder is named by its commit, and fills as files are fetched. A local one may be written again.
    model = Path(cached_file(setting.model, "config.json")).parent
    model_files = sorted(filter(Path.is_file, model.iterdir())) if Path(setting.model).is_dir() else []
    package = Path(__file__).parent.parent
    code = [path for name in ("modeling", "data", "training") for path in sorted((package / name).glob("*.py"))]
    facts = [
        {name: part._fingerprint for name, part in setting.splits.items()},
        asdict(setting.recipe),
        {name: value for name, value in setting.args.to_dict().items() if name not in _NO_EFFECT},
        [setting.args.world_size, setting.labels, setting.max_eval_contexts, version("torch"), version("transformers")],
        [model.name] + [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in model_files],
        [path.read_text(encoding="utf-8") for path in code],
    ]
    return json.dumps(facts, sort_keys=True, default=str)


class Runs:
    """The runs in a folder. Each is trained only if no finished one has the same settings."""

    def __init__(self, setting: Setting, folder: Path, keep_models: bool) -> None:
        self.setting, self.folder, self.keep_models = setting, folder, keep_models
        self.fingerprint: str | None = None

    def get(self, name: str, arm: Arm, seed: int) -> dict[str, Any]:
        main, kept = self.setting.args.process_index == 0, [None, None]
        if main:  # one process decides, so that all of them train or none does
            kept = self._look_up(arm, seed)
        path, run = broadcast_object_list(kept)
        if run is None:
            logger.info(f"Training {name}, seed {seed}.")
            result = run_arm(self.setting, arm, seed, path.with_suffix("") if self.keep_models else None)
            run = json.loads(json.dumps(result | {"model": path.stem if self.keep_models else None}))
            if main:
                write_record(path, run)
        return run

    def _look_up(self, arm: Arm, seed: int) -> list[Any]:
        self.fingerprint = self.fingerprint or _fingerprint(self.setting)
        key = hashlib.sha256(f"{self.fingerprint}{arm}{seed}".encode()).hexdigest()[:16]
        path = self.folder / f"{arm.mode}-{seed}-{key}.json"
        run = read_record(path)
        return [path, None if run and self.keep_models and not run["model"] else run]


def _collect(runs: list[dict[str, Any]], labels: Sequence[str]) -> dict[str, Any]:
    """Each figure as a list with a value for each seed."""
    arm = {name: [run[name] for run in runs] for name in runs[0] if name != "splits"}
    for split in runs[0]["splits"]:
        parts = [run["splits"][split] for run in runs]
        for name in ("loss", "calibration_error", "loss_by_period"):
            arm[f"{split}_{name}"] = [part[name] for part in parts]
        if labels:
            for metric in ("ne", "auc"):
                by_label = {label: [part["labels"][label][metric] for part in parts] for label in labels}
                arm[f"{split}_{metric}"] = by_label  # type: ignore[assignment]
        else:
            arm[f"{split}_perplexity"] = [math.exp(part["loss"]) for part in parts]
    return arm


def _pairs(names: Sequence[str]) -> list[tuple[str, str]]:
    """Each arm against no time, against the prefix and against its own control; and the triplet against its parts."""
    triplet = [name for name in names if name.startswith("content")]
    usual = [name for name in names if name not in triplet]
    base = "ordinal" if "ordinal" in usual else usual[0]
    pairs = [(name, base) for name in usual if name != base]
    pairs += [(name, "text_prefix") for name in usual if name != base and not name.endswith("_shuffled")]
    pairs += [(name, f"{name}_shuffled") for name in usual]
    pairs += [(name, "content") for name in triplet] + [("content_time_source", name) for name in triplet]
    return [(arm, other) for arm, other in dict.fromkeys(pairs) if arm != other and other in names]


def _difference(arm: list[dict[str, Any]], other: list[dict[str, Any]], split: str) -> dict[str, Any]:
    ours, theirs = (np.array([run["splits"][split]["timeline_losses"] for run in runs]) for runs in (arm, other))
    return paired_difference(ours - theirs, np.array(arm[0]["splits"][split]["timeline_counts"]))


def compare(runs: Runs, arms: dict[str, Arm], seeds: Sequence[int], formats: Sequence[str]) -> dict[str, Any]:
    """The content of results.json."""
    trials: dict[str, float] = {}
    if prefixed := [name for name, arm in arms.items() if arm.date_format is not None]:
        for form in formats:
            trial = runs.get(f"text_prefix as {form!r}", replace(arms["text_prefix"], date_format=form), seeds[0])
            trials[form] = trial["splits"]["validation"]["loss"]
        arms = arms | {name: replace(arms[name], date_format=min(trials, key=trials.__getitem__)) for name in prefixed}
    done = {name: [runs.get(name, arm, seed) for seed in seeds] for name, arm in arms.items()}
    setting = runs.setting
    return {
        "model": Path(setting.model).name if Path(setting.model).is_dir() else setting.model,
        "labels": list(setting.labels),
        "seeds": list(seeds),
        "splits": {name: describe(part) for name, part in setting.splits.items()},
        "prefix_validation_loss": trials,
        "arms": {name: asdict(arms[name]) | _collect(done[name], setting.labels) for name in arms},
        "differences": [
            {"arm": arm, "against": other, "split": split} | _difference(done[arm], done[other], split)
            for split in TEST_SPLITS
            for arm, other in _pairs(list(arms))
        ],
    }
