"""A task that needs elapsed time: which of several shuffled, dated statements is the latest before the query."""

from typing import Any

import numpy as np
import torch
from transformers import set_seed

from hf_timestamp import TimestampProcessor, TimestampTrainer, add_timestamps
from hf_timestamp.modeling.configuration_timestamp import GENERATORS

from .answering import BATCH, COLOURS, MODEL, answered, fit_answers
from .jobs import Runner, spread_table

YEARS = {"train": ("1990", "2010"), "validation": ("2015", "2025"), "test": ("2040", "2100")}
STATEMENTS, MAX_AGE_DAYS = 5, 365
STEPS, QUESTIONS, LEARNING_RATE = 400, 1000, 3e-4
ARMS = ("ordinal", "text_prefix", *GENERATORS)


def questions(processor: TimestampProcessor, split: str, count: int, seed: int, prefix: bool) -> list[dict[str, Any]]:
    """Timelines of colours in random order, and then a query whose last token is the newest colour."""
    rng, (first, last) = np.random.default_rng([seed, list(YEARS).index(split)]), np.array(YEARS[split], "M8[D]")
    texts, times = [], []
    for asked in first + rng.integers((last - first).astype(int), size=count):
        ages = 1 + rng.choice(MAX_AGE_DAYS, STATEMENTS, replace=False)
        colours = rng.choice(COLOURS, STATEMENTS, replace=False).tolist()
        times.append([*(asked - ages), asked])
        events = [*colours, f" now{colours[ages.argmin()]}"]
        texts.append([f"{time}" * prefix + event for time, event in zip(times[-1], events, strict=True)])
    return answered(processor, texts, times)


@torch.no_grad()
def _accuracy(trainer: TimestampTrainer, examples: list[dict[str, Any]]) -> float:
    right = 0
    for start in range(0, len(examples), BATCH):
        batch = trainer.data_collator(examples[start : start + BATCH])
        labels = batch.pop("labels")
        columns = (labels != -100).any(dim=0).nonzero()[:, 0]
        guesses = trainer.model.eval()(**batch, logits_to_keep=columns - 1).logits.argmax(-1)
        right += int((guesses == labels[:, columns]).sum())
    return right / len(examples)


def latest_run(arm: str, seed: int, steps: int = STEPS) -> dict[str, Any]:
    set_seed(seed)
    options: dict[str, Any] = {"generator": arm, "time_scales": ["week", "year"]} if arm in GENERATORS else {}
    model, processor = add_timestamps(MODEL, "ordinal", start_token=True, **options)
    sizes = {"train": steps * BATCH, "validation": QUESTIONS, "test": QUESTIONS}
    sets = {split: questions(processor, split, size, seed, arm == "text_prefix") for split, size in sizes.items()}
    trainer = fit_answers(model, processor, sets.pop("train"), seed, LEARNING_RATE)
    return {split: _accuracy(trainer, examples) for split, examples in sets.items()}


def latest_tables(runner: Runner, seeds: list[int]) -> str:
    results = runner.run(latest_run, (({"arm": a}, {"arm": a, "seed": seed}) for seed in seeds for a in ARMS))
    return spread_table(results.melt("arm", ["validation", "test"], "years", "right"), "arm", "years", "right", ".1%")
