"""The held-out loss that each of our training paths reaches, on the same batches."""

import json
import tempfile
from argparse import Namespace
from pathlib import Path

import pandas as pd

from .timing import in_fresh_process
from .training import train_command


def _run(options: Namespace, setup: str, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--max-steps {options.steps} --seed {seed} --max-eval-contexts 60"
        train_command(options, folder, setup, *flags.split())
        scores = json.loads(Path(folder, "results.json").read_text(encoding="utf-8"))
    return {split: part["loss"] for split, part in scores.items()}


def table(options: Namespace) -> pd.DataFrame:
    ours = [setup for setup in options.setups if setup.startswith("ours")]
    runs = {(setup, seed): in_fresh_process(_run, options, setup, seed) for setup in ours for seed in options.seeds}
    return pd.DataFrame(runs).T.unstack().round(4)
