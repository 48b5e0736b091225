"""`hf-timestamp inspect`."""

import json
import sys
from argparse import Namespace
from dataclasses import asdict

import pandas as pd
import torch

from ..analysis.inspection import Inspection, inspect_model
from ..training.checkpoints import load_any_model
from ..training.loading import inference_options
from .common import load_settings, plots

SHOWN_PERIODS = 10


def _print(found: Inspection) -> None:
    print(f"Model: {found.model}\nTrained on: {' to '.join(found.time_range)} UTC")
    print(f"Added parameters: {found.added_parameters:,} ({found.added_parameters / found.other_parameters:.2%})")
    if found.gate_periodic is not None:
        print(f"Gate: {found.gate_periodic:.0%} oscillators, {1 - found.gate_periodic:.0%} trend")
    if found.lambda_ is not None:
        print(f"Lambda: {found.lambda_:.4f}")
    if not any(period.kind == "found" for period in found.periods):
        print("Period search: no cycle found, or not run")
    if found.periods:
        for pathway, rows in pd.DataFrame(found.periods).groupby("pathway"):
            table = rows[["period", "kind", "strength"]].head(SHOWN_PERIODS)
            print(f"\nPeriods of the {pathway}, the strongest {len(table)} of {len(rows)}")
            print(table.to_string(index=False, formatters={"strength": "{:.1%}".format}))


def run(options: Namespace) -> None:
    loading = inference_options(load_settings(options), torch.device("cpu"))  # the backbone is never run
    found = inspect_model(load_any_model(options.checkpoint or options.model, **loading))
    if options.json:
        print(json.dumps({key.rstrip("_"): value for key, value in asdict(found).items() if key != "gate_by_time"}))
    else:
        _print(found)
    if options.plot:
        plots().plot_inspection(found, options.plot)
        print(f"\nThe plots are in {options.plot}", file=sys.stderr)
