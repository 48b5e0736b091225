"""`hf-timestamp inspect`."""

import json
import sys
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict

import pandas as pd
import torch

from ..analysis.inspection import Inspection, inspect_model
from ..analysis.texts import one_line
from ..training.checkpoints import load_any_model, saved_processor
from ..training.loading import inference_options
from .common import load_settings, plots

SHOWN_PERIODS = 5
SHOWN_WORDS = 8


def _headline(found: Inspection) -> str:
    first, last = (time[:10] for time in found.time_range)
    if not any(period.strength for period in found.periods):
        if found.rising or found.falling:
            return f"This model follows the date from {first} to {last} by its counts of words alone."
        return "This model has no learned response to the date."
    cycles = dict.fromkeys(period.period for period in found.periods if period.kind == "found")
    search = f"a cycle of {' and one of '.join(cycles)}" if cycles else "no cycle that a search found"
    return f"This model follows the date from {first} to {last}, in a corpus with {search}."


def _print_words(title: str, factors: dict[str, float]) -> None:
    words = [f"{one_line(word)} (x{factor:.3g})" for word, factor in list(factors.items())[:SHOWN_WORDS]]
    if words:
        print(f"\n{title}: {', '.join(words)}")


def _print(found: Inspection) -> None:
    print(_headline(found))
    _print_words("Words that rose most", found.rising)
    _print_words("Words that fell most", found.falling)
    if found.periods:
        for pathway, rows in pd.DataFrame(found.periods).groupby("pathway"):
            table = rows[["period", "kind", "strength"]].head(SHOWN_PERIODS).assign(chance=1 / len(rows))
            print(f"\nPeriods of the {pathway}, the strongest {len(table)} of {len(rows)}")
            print(table.to_string(index=False, float_format="{:.1%}".format))
        print("Every cycle starts loud, so a `set` one can be strong though the corpus lacks it.")
    print(f"\nModel: {found.model}\nTrained on: {' to '.join(found.time_range)} UTC")
    print(f"Added parameters: {found.added_parameters:,} ({found.added_parameters / found.other_parameters:.2%})")
    if found.gate_periodic is not None:
        print(f"Gate: {found.gate_periodic:.0%} oscillators, {1 - found.gate_periodic:.0%} trend (chance: 50%)")
    if found.lambda_ is not None:
        print(f"Lambda: {found.lambda_:.4f}")


def run(options: Namespace) -> None:
    loading = inference_options(load_settings(options), torch.device("cpu"))  # the backbone is never run
    name = options.checkpoint or options.model
    model, processor = load_any_model(name, **loading), None
    with suppress(OSError, ValueError):  # without its processor, a model only has no words to show
        processor = saved_processor(name)
    found = inspect_model(model, processor)
    if options.json:
        print(json.dumps({key.rstrip("_"): value for key, value in asdict(found).items() if key != "gate_by_time"}))
    else:
        _print(found)
    if options.plot:
        plots().plot_inspection(found, options.plot)
        print(f"\nThe plots are in {options.plot}", file=sys.stderr)
