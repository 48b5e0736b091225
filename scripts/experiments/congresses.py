"""Facts that change, learned one Congress at a time."""

import tempfile
from pathlib import Path
from typing import Any

import pandas as pd

from hf_timestamp import TimelineDataset, load_corpus
from hf_timestamp.modeling.hub import markdown_table

from .facts import BATCH, LEARNING_RATE, save_small_model, score_answers
from .jobs import Runner
from .updates import SEQUENTIAL, train_on

PARENT_CONGRESS, PARENT_STEPS, UPDATE_STEPS = 113, 200, 80
ARMS = SEQUENTIAL | {"written date": {"mode": "ordinal", "write_date": "%Y"}}


def split_congresses(data: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The facts to train on, and those to ask: of the second half of a Congress's first year, if they ever change."""
    facts = pd.read_parquet(data)
    facts["congress"] = (facts.timestamp.dt.year - 1787) // 2
    is_asked = (facts.timestamp.dt.year % 2 == 1) & (facts.timestamp.dt.month > 6) & (facts.congress >= PARENT_CONGRESS)
    changes = facts.groupby("query").answer.transform("nunique") > 1
    return facts[~is_asked], facts[is_asked & changes]


def _score(model: Any, processor: Any, asked: pd.DataFrame) -> tuple[float, float]:
    contexts = TimelineDataset(load_corpus(asked[["text", "timestamp"]]), processor, 128, "single", dropout=0)
    return score_answers(model, contexts, asked)


def congresses_run(data: str, arm: str, steps: int | None = None) -> dict[str, Any]:
    train, asked = split_congresses(data)
    settings, rows = {"sampling": "single", "sampled_tokens": 0} | ARMS[arm], []
    training = {"per_device_train_batch_size": BATCH, "learning_rate": LEARNING_RATE}
    with tempfile.TemporaryDirectory() as scratch:
        start = f"{scratch}/pretrained"
        save_small_model(pd.concat([train, asked]), start)
        for newest, facts in train.groupby(train.congress.clip(lower=PARENT_CONGRESS)):
            folder = Path(scratch, str(newest))
            max_steps = steps or (PARENT_STEPS if newest == PARENT_CONGRESS else UPDATE_STEPS)
            model, processor = train_on(start, facts, folder, settings, max_steps=max_steps, **training)
            start = str(folder)
            for congress, part in asked[asked.congress <= newest].groupby("congress"):
                rows.append((int(newest), int(congress), *_score(model, processor, part)))
    return {"errors": rows}


def congresses_tables(runner: Runner, data: str) -> str:
    rows = []
    for run in runner.run(congresses_run, (({"arm": arm}, {"data": data, "arm": arm}) for arm in ARMS)).itertuples():
        errors = pd.DataFrame(run.errors, columns=["trained_to", "congress", "wrong", "loss"])
        stages = {"when it was the newest": errors.congress, "at the end": errors.trained_to.max()}
        for when, trained_to in stages.items():
            rows.append([run.arm, when, *errors.wrong[errors.trained_to == trained_to].map("{:.1%}".format)])
    return markdown_table(["wrong answers", "", *errors.congress.unique()], rows)
