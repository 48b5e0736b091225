"""Trains briefly in each mode, and prints every loss to its last digit, with a digest of the final weights.

A change that should not alter the computation prints the same before and after. It uses only the commands, so it also
runs against an older checkout: put that checkout on PYTHONPATH.
"""

import argparse
import contextlib
import hashlib
import json
import sys
import tempfile
from pathlib import Path

from hf_timestamp.cli.main import main

SHORT = "--max-steps 3 --logging-steps 1 --context-length 64 --max-eval-contexts 4 --learning-rate 1e-3"
TRAIN_CASES = [
    "--mode ordinal",
    "--mode embedding",
    "--mode fixed_rotation",
    "--mode rotation",
    "--mode both",
    "--mode both --sampled-tokens 0",
    "--mode both --lora",
    "--mode both --time-encoding paper000 --angles paper003 --sampling log_uniform",
    "--mode ordinal --generator damped_rotation",
    "--mode embedding --generator jordan --unordered --sampling random",
]
COMPARE_CASE = "--arms text_prefix embedding --prefix-formats %Y --seeds 0"


def run_command(command: str, case: str, flags: list[str], folder: str) -> dict:
    """The content of the run's results.json."""
    with contextlib.redirect_stdout(sys.stderr):
        main([command, *flags, *SHORT.split(), *case.split(), "--output-dir", folder])
    return json.loads(Path(folder, "results.json").read_text(encoding="utf-8"))


def train_figures(case: str, flags: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        scores = run_command("train", case, flags, folder)
        log = json.loads(Path(folder, "trainer_state.json").read_text(encoding="utf-8"))["log_history"]
        (weights,) = Path(folder).glob("*.safetensors")
        digest = hashlib.sha256(weights.read_bytes()).hexdigest()
    return {"losses": [entry["loss"] for entry in log if "loss" in entry], "scores": scores, "weights": digest}


def compare_figures(case: str, flags: list[str]) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        arms = run_command("compare", case, flags, folder)["arms"]
    return {name: arm["heldout_loss"] + arm["future_loss"] for name, arm in arms.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags, such as --data, go to the commands.")
    parser.add_argument("--label-column", help="also compare on this yes-or-no label")
    options, flags = parser.parse_known_args()
    for case in TRAIN_CASES:
        print(case, json.dumps(train_figures(case, flags)))
    print(COMPARE_CASE, json.dumps(compare_figures(COMPARE_CASE, flags)))
    if options.label_column:
        case = f"{COMPARE_CASE} --label-columns {options.label_column}"
        print(case, json.dumps(compare_figures(case, flags)))
