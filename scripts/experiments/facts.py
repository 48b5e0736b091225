"""Facts that change: who held an office on dates that were not trained on."""

import tempfile
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from hf_timestamp import TimelineDataset, load_corpus
from hf_timestamp.settings import RunSettings
from hf_timestamp.training.comparison import Arm, ComparisonConfig, train_arm
from hf_timestamp.training.evaluation import score_contexts

from .jobs import Runner, scratch_arguments, spread_table
from .small_vocabulary import save_with_small_vocabulary

MODEL = "EleutherAI/pythia-14m"
STEPS, BATCH, LEARNING_RATE = (300, 600), 128, 1e-3
ARMS = {"embedding": Arm("embedding", sources=False), "text_prefix": Arm("ordinal", sources=False, date_format="%Y")}


def split_dates(facts: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Of every seven dates, one is for validation and one for the test. Both keep only the facts that change."""
    turn = facts.timestamp.rank(method="dense") % 7
    changes = facts.groupby("query").answer.transform("nunique") > 1
    asked = {name: facts[(turn == n) & changes] for name, n in (("validation", 0), ("test", 3))}
    return {"train": facts[~turn.isin([0, 3])]} | asked


def score_answers(model: Any, contexts: TimelineDataset, facts: pd.DataFrame) -> tuple[float, float]:
    """The share of these `facts` for which greedy decoding would not write exactly the answer, and its loss."""
    questions = facts["query"].str.partition(" _X_")[0].iloc[contexts.pieces.event]
    given = np.array([len(ids) for ids in contexts.processor.tokenize(list(questions))])
    scores = score_contexts(model, contexts, None, 0)
    answers = scores[scores.groupby("context").cumcount() >= given[scores.context]]
    return 1 - answers.groupby("context").outcome.min().mean(), answers.loss.mean()


def save_small_model(facts: pd.DataFrame, folder: str) -> None:
    dates = facts.timestamp.dt.strftime("Written in %B %Y.\n%Y\n")
    save_with_small_vocabulary(MODEL, [*facts.text, *dates], folder)


def facts_run(data: str, arm: str, seed: int, steps: int) -> dict[str, Any]:
    facts = pd.read_parquet(data)
    frames = split_dates(facts)
    splits = {name: load_corpus(frame[["text", "timestamp"]]) for name, frame in frames.items()}
    settings = RunSettings(sampling="single", sampled_tokens=0)
    training = {"max_steps": steps, "per_device_train_batch_size": BATCH, "learning_rate": LEARNING_RATE}
    with tempfile.TemporaryDirectory() as model, scratch_arguments(**training) as args:
        save_small_model(facts, model)
        trainer, scored = train_arm(ComparisonConfig(model, splits, settings, args), ARMS[arm], seed)
    errors = {}
    for name, contexts in scored.items():
        errors[name], errors[f"{name} loss"] = score_answers(trainer.model, contexts, frames[name])
    return errors | {"facts": len(frames["test"])}


def facts_tables(runner: Runner, data: str) -> str:
    jobs = (
        ({"arm": arm, "steps": steps}, {"data": data, "arm": arm, "seed": seed, "steps": steps})
        for seed, steps, arm in product(range(3), STEPS, ARMS)
    )
    results = runner.run(facts_run, jobs)
    table = spread_table(results, "arm", "steps", "test", ".1%")
    return f"Wrong answers, of {results.facts[0]:,} test facts, by the number of steps\n\n{table}"
