"""Runs an experiment's jobs side by side, one thread each, and keeps their results so that it can resume."""

import hashlib
import json
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from tqdm.auto import tqdm

from .records import read_record, write_record

SEEDS = range(5)
TUNING_SEED = 100


def _run_and_keep(function: Callable[..., dict], settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    key = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
    path = folder / f"{function.__name__}-{key}.json"
    if not path.exists():
        torch.set_num_threads(1)
        write_record(path, {"settings": settings, "result": function(**settings)})
    return read_record(path)["result"]


class Runner:
    """A result is keyed by its settings, not by the code: use a new folder after changing that."""

    def __init__(self, folder: Path, workers: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.pool = folder, ProcessPoolExecutor(workers, get_context("spawn"))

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

    def spread(values: pd.Series) -> str:
        return f"{values.mean():{digits}}" + f" ± {values.std():{digits}}" * (len(values) > 1)

    table = results.pivot_table(value, rows, columns, aggfunc=spread, sort=False).fillna("").reset_index()
    lines = [list(map(str, table.columns)), ["---"] * table.shape[1], *table.astype(str).to_numpy().tolist()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
