"""Facts that change: who held an office on dates that were not trained on."""

import tempfile
from typing import Any

import numpy as np
import pandas as pd
from transformers import TrainingArguments

from ..data.corpus import load_corpus
from .arms import Arm, Setting, train_arm
from .finetune import TRAINING_DEFAULTS, Recipe
from .scoring import score_contexts

MODEL = "EleutherAI/pythia-14m"
STEPS, BATCH = 400, 128


def split_dates(facts: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Of every seven dates, one is for validation and one for the test. Both keep only the facts that change."""
    turn = facts.timestamp.rank(method="dense") % 7
    changes = facts.groupby("query").answer.transform("nunique") > 1
    asked = {name: facts[(turn == n) & changes] for name, n in (("validation", 0), ("test", 3))}
    return {"train": facts[~turn.isin([0, 3])]} | asked


def facts_run(
    data: str,
    mode: str,
    date_format: str | None,
    rate: float,
    seed: int,
    steps: int = STEPS,
    model: str = MODEL,
    tlr=3e-3,
    **conv,
) -> dict[str, Any]:
    """The share of each split's facts for which greedy decoding would not write exactly the answer."""
    frames = split_dates(pd.read_parquet(data))
    splits = {name: load_corpus(frame[["text", "timestamp"]]) for name, frame in frames.items()}
    with tempfile.TemporaryDirectory() as folder:
        settings = {"max_steps": steps, "per_device_train_batch_size": BATCH, "learning_rate": rate}
        args = TrainingArguments(folder, **TRAINING_DEFAULTS | settings, save_strategy="no", logging_strategy="no")
        setting = Setting(
            model, splits, Recipe(conv, sampling="single", sampled_tokens=2048, time_learning_rate=tlr), args, (), None
        )
        trainer, scored = train_arm(setting, Arm(mode, False, date_format), seed)
    errors = {}
    for name, contexts in scored.items():
        questions = frames[name]["query"].str.partition(" _X_")[0].iloc[contexts.pieces.event]
        given = np.array([len(ids) for ids in contexts.processor.tokenize(list(questions))])
        scores = score_contexts(trainer.model, contexts, None, 0)
        answers = scores[scores.groupby("context").cumcount() >= given[scores.context]]
        errors[name] = 1 - answers.groupby("context").outcome.min().mean()
    return errors
