"""Runs an experiment's jobs side by side, one thread each, and keeps their results so that it can resume."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from tqdm.auto import tqdm
from transformers import TrainingArguments

from hf_timestamp.modeling.hub import markdown_table
from hf_timestamp.training.finetune import training_defaults
from hf_timestamp.training.metrics import mean_and_spread
from hf_timestamp.training.output_folder import cached_record_path, read_record, write_record

SEEDS = range(5)
TUNING_SEED = 100


def _run_and_keep(function: Callable[..., dict], settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    path = cached_record_path(folder, function.__name__, settings)
    if not path.exists():
        torch.set_num_threads(1)
        write_record(path, {"settings": settings, "result": function(**settings)})
    return read_record(path)["result"]


class Runner:
    """A result is keyed by its settings, not by the code: use a new folder after changing that."""

    def __init__(self, folder: Path, workers: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.pool = ProcessPoolExecutor(workers, get_context("spawn"))

    def run(self, function: Callable[..., dict], jobs: Iterable[tuple[dict, dict]]) -> pd.DataFrame:
        """A job is its labels and its settings. Returns a row of labels and results for each."""
        jobs = list(jobs)
        distinct = {json.dumps(settings, sort_keys=True): settings for _, settings in jobs}
        futures = {key: self.pool.submit(_run_and_keep, function, s, self.folder) for key, s in distinct.items()}
        return pd.DataFrame(
            labels | futures[json.dumps(settings, sort_keys=True)].result() for labels, settings in tqdm(jobs)
        )


def spread_table(results: pd.DataFrame, rows: Any, columns: Any, value: str, digits: str) -> str:
    """A Markdown table of the mean ± the standard deviation over seeds."""
    table = results.pivot_table(value, rows, columns, aggfunc=partial(mean_and_spread, digits=digits), sort=False)
    table = table.fillna("").reset_index()
    return markdown_table(table.columns, table.to_numpy())


@contextmanager
def scratch_arguments(**settings: Any) -> Iterator[TrainingArguments]:
    """The commands' training arguments with these `settings`, for a run that logs nothing and keeps nothing."""
    with tempfile.TemporaryDirectory() as folder:
        yield TrainingArguments(folder, **training_defaults() | settings, save_strategy="no", logging_strategy="no")
