"""Classifiers from a few hundred rows, with default flags: classes that only the date tells, and real ones."""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline

from hf_timestamp.cli.main import main
from hf_timestamp.modeling.hub import markdown_table

from .jobs import Runner

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TRAINED_ROWS, TESTED_ROWS = 400, 1000
COMMITS = "a commit's component"
DATE_RULES: dict[str, Callable[[Any], Any]] = {
    "one of three eras": lambda times: (times.year - 2010) // 3,
    "an odd or an even year": lambda times: times.year % 2,
    "the quarter of the year": lambda times: times.quarter,
    "a weekend or not": lambda times: times.dayofweek >= 5,
}


def _rows(data: str, task: str) -> pd.DataFrame:
    size = TRAINED_ROWS + TESTED_ROWS
    if task == COMMITS:
        commits = pd.read_parquet(data).sample(size, random_state=0)
        return pd.DataFrame({"text": commits.text, "timestamp": commits.timestamp, "kind": commits.component})
    times = pd.Timestamp("2010") + pd.to_timedelta(np.random.default_rng(0).integers(9 * 365, size=size), unit="D")
    return pd.DataFrame({"text": "The same text.", "timestamp": times, "kind": DATE_RULES[task](times).astype(str)})


def classes_run(data: str, task: str, steps: int | None = None) -> dict[str, Any]:
    rows = _rows(data, task)
    train, test = rows[:TRAINED_ROWS], rows[TRAINED_ROWS:]
    with tempfile.TemporaryDirectory() as folder:
        train.to_parquet(f"{folder}/train.parquet")
        test.to_parquet(f"{folder}/test.parquet")
        flags = ["--model", MODEL, "--label-column", "kind", *([] if steps is None else ["--max-steps", str(steps)])]
        main(["train", *flags, "--data", f"{folder}/train.parquet", "--output-dir", f"{folder}/model"])
        main(["predict", f"{folder}/model", "--data", f"{folder}/test.parquet", "--output", f"{folder}/out.parquet"])
        answers = pd.read_parquet(f"{folder}/out.parquet")
    words = make_pipeline(TfidfVectorizer(sublinear_tf=True), LogisticRegressionCV(cv=3, max_iter=1000))
    return {
        "ours": (answers.label == answers.kind).mean(),
        "TF-IDF": words.fit(train.text, train.kind).score(test.text, test.kind),
    }


def classes_tables(runner: Runner, data: str) -> str:
    runs = runner.run(classes_run, (({"task": task}, {"data": data, "task": task}) for task in [*DATE_RULES, COMMITS]))
    rows = [[run["task"], f"{run['ours']:.1%}", f"{run['TF-IDF']:.1%}"] for run in runs.to_dict("records")]
    return markdown_table(["Accuracy", "ours", "TF-IDF, with no time"], rows)
