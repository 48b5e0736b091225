"""Dates commit messages from a corpus whose early years are nearly empty."""

from typing import Any

import numpy as np
import pandas as pd

from hf_timestamp import add_timestamps, count_wording, date_text, load_corpus, split_corpus
from hf_timestamp.settings import RunSettings
from hf_timestamp.training.finetune import finetune

from .jobs import Runner, scratch_arguments, spread_table

MODEL = "EleutherAI/pythia-14m"
THIN_BEFORE, KEPT_SHARE = "2018", 0.005
STEPS, TEXTS, YEAR = 200, 100, pd.Timedelta(days=365.2425)


def _errors(guesses: Any, truth: pd.Series) -> dict[str, float]:
    years = (guesses - truth).abs() / YEAR
    return {"median error": years.median(), "mean error": years.mean()}


def uneven_run(data: str, seed: int, split: str = "test", steps: int = STEPS) -> dict[str, Any]:
    """The errors in years, and how often the 80% interval covers, for each way of dating."""
    commits = pd.read_parquet(data, columns=["text", "timestamp"])
    is_late = commits.timestamp.dt.year >= int(THIN_BEFORE)
    kept = commits[is_late | (np.random.default_rng(seed).random(len(commits)) < KEPT_SHARE)]
    splits = split_corpus(load_corpus(kept), heldout=0.1, future=0, spans=40)
    train, unseen = splits["train"], splits["heldout"].to_pandas().sample(frac=1, random_state=seed)
    asked = unseen[["validation", "test"].index(split) :: 2][:TEXTS].reset_index()

    models = {"converted": add_timestamps(MODEL, corpus=train, start_token=True)}
    settings = RunSettings(context_length=256, sampled_tokens=4096, heldout_fraction=0)
    with scratch_arguments(max_steps=steps, learning_rate=2e-4, seed=seed) as args:
        models["trained"] = finetune(MODEL, train, settings, args)[:2]

    results = {"the middle event": _errors(train.to_pandas().timestamp.median(), asked.timestamp)}
    for name, (model, processor) in models.items():
        for label, wording in ((name, None), (f"{name}, with counts", count_wording(train, processor))):
            found = pd.DataFrame(vars(date_text(model, processor, text, wording=wording)) for text in asked.text)
            covered = asked.timestamp.between(found.low, found.high).mean()
            results[label] = _errors(found.best, asked.timestamp) | {"covered": covered}
    return {"methods": results}


def uneven_tables(runner: Runner, data: str) -> str:
    runs = runner.run(uneven_run, (({}, {"data": data, "seed": seed}) for seed in range(3)))
    scores = pd.concat(pd.DataFrame(methods).T.reset_index(names="method") for methods in runs.methods)
    return spread_table(scores.melt("method").dropna(), "method", "variable", "value", ".2f")
