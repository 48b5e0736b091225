"""The held-out loss that each of our training paths reaches, on the same batches."""

import json
import tempfile
from argparse import Namespace
from pathlib import Path

import pandas as pd

from .timing import in_fresh_process
from .training import train_command


def _run(options: Namespace, setup: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        train_command(options, folder, setup, "--max-steps", str(options.steps), "--max-eval-contexts", "60")
        scores = json.loads(Path(folder, "results.json").read_text(encoding="utf-8"))
    return {split: part["loss"] for split, part in scores.items()}


def table(options: Namespace) -> pd.DataFrame:
    ours = [setup for setup in options.setups if setup.startswith("ours")]
    return pd.DataFrame({setup: in_fresh_process(_run, options, setup) for setup in ours}).T.round(4)
