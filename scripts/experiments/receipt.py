"""Three sources each name a colour, and the one who is right changes with the season. Does the receipt name it?"""

from typing import Any

import datasets
import numpy as np
import pandas as pd
from transformers import set_seed

from hf_timestamp import add_timestamps, source_receipt
from hf_timestamp.settings import RunSettings

from .answering import BATCH, COLOURS, MODEL, answered, fit_answers
from .jobs import Runner, spread_table

SOURCES, QUERY = ["ann", "bo", "cy"], "It is"
YEARS = {"train": ("2000", "2010"), "validation": ("2010", "2014"), "test": ("2014", "2022")}
STEPS, QUESTIONS, LEARNING_RATE, FAST_TIME_RATE = 400, 200, 1e-4, 2e-2
# Each arm's arguments for `add_timestamps`, and its time learning rate.
ARMS: dict[str, tuple[dict[str, Any], float]] = {
    "the defaults": ({"sources": SOURCES}, RunSettings.time_learning_rate),
    "the fast time rate": ({"sources": SOURCES}, FAST_TIME_RATE),
    "no time": ({"mode": "ordinal", "sources": SOURCES}, FAST_TIME_RATE),
    "no sources": ({}, FAST_TIME_RATE),
}


def scenes(split: str, count: int, seed: int) -> list[dict[str, Any]]:
    """The sources speak in random order and name different colours. Each is right for a third of every year."""
    rng, (first, last) = np.random.default_rng([seed, list(YEARS).index(split)]), np.array(YEARS[split], "M8[s]")
    found = []
    for time in first + rng.integers((last - first).astype(int), size=count):
        said = dict(zip(rng.permutation(SOURCES).tolist(), rng.choice(COLOURS, 3, replace=False).tolist(), strict=True))
        expert = SOURCES[time.item().month % 12 // 4]
        found.append({"time": time, "said": said, "expert": expert})
    return found


def _read(model: Any, processor: Any, scene: dict[str, Any]) -> dict[str, float]:
    said, expert = scene["said"], scene["expert"]
    events = {"text": [f"I say{colour}" for colour in said.values()], "source": list(said)}
    timeline = datasets.Dataset.from_dict(events | {"timestamp": [scene["time"].item()] * len(said)})
    table = source_receipt(model, processor, timeline, QUERY, scene["time"], said[expert]).sources
    return {
        "attention names the right source": table.attention.idxmax() == expert,
        "its share": table.attention[expert],
        "both name the same source": table.attention.idxmax() == table.left_out.idxmin(),
        "rank correlation": table.attention.corr(-table.left_out, "spearman"),
    }


def receipt_run(arm: str, seed: int, steps: int = STEPS) -> dict[str, Any]:
    set_seed(seed)
    conversion, time_rate = ARMS[arm]
    model, processor = add_timestamps(MODEL, time_range=YEARS["train"], start_token=True, **conversion)
    train = scenes("train", steps * BATCH, seed)
    texts = [[*(f"I say{colour}" for colour in s["said"].values()), QUERY + s["said"][s["expert"]]] for s in train]
    sources = [[*scene["said"], None] for scene in train] if processor.sources else None
    examples = answered(processor, texts, [scene["time"] for scene in train], sources)
    fit_answers(model, processor, examples, seed, LEARNING_RATE, time_rate)
    return {
        split: pd.DataFrame(_read(model, processor, s) for s in scenes(split, QUESTIONS, seed)).mean().to_dict()
        for split in ("validation", "test")
    }


def receipt_tables(runner: Runner) -> str:
    results = runner.run(receipt_run, (({"arm": a}, {"arm": a, "seed": seed}) for seed in range(3) for a in ARMS))
    scores = pd.DataFrame(list(results.test)).assign(arm=results.arm).melt("arm")
    return spread_table(scores, "arm", "variable", "value", ".3f")
