"""How `train` ends: what the run changed, whether the date matters, an example, and what to do next."""

import json
import shlex
from typing import Any

import datasets
import numpy as np
from jinja2 import TemplateError
from transformers import set_seed

from ..analysis.texts import one_line
from ..data.store import has_chats
from ..modeling.constants import DAY_US
from ..modeling.hub import FURTHER
from ..settings import GENERATION_TEMPERATURE
from ..training.finetune import FinishedRun
from ..training.tasks import LABEL_COLUMNS, TEXT
from .common import sampling_options
from .scores import print_scores, use_of_dates

PROMPT_WORDS = 3
PROMPT_CHARACTERS = 40
NEW_TOKENS = 24
LINE_CHARACTERS = 200
FEW_STEPS = 20


def continue_text(model: Any, processor: Any, inputs: Any, max_new_tokens: int, **options: Any) -> str:
    """What the model writes after these inputs, on one line. Each call draws the same random numbers."""
    set_seed(0)
    options = sampling_options(GENERATION_TEMPERATURE) | options
    output = model.generate(
        **inputs.to(model.device),
        max_new_tokens=max_new_tokens,
        eos_token_id=processor.separator_id,
        pad_token_id=processor.separator_id,
        use_cache=True,
        **options,
    )
    return processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def _print_example(run: FinishedRun, corpus: datasets.Dataset, dates: list[str]) -> None:
    """The opening of one of the corpus's texts, or a chat's first question, continued at each date."""
    row = corpus[len(corpus) // 2]
    if has_chats(corpus):
        messages = json.loads(row["messages"])
        asked = next((message["content"] for message in messages if message["role"] == "user"), None)
        prompt = (asked or "Hello")[:LINE_CHARACTERS]
    else:
        prompt = " ".join((row["text"] or "The").split(maxsplit=PROMPT_WORDS)[:PROMPT_WORDS])[:PROMPT_CHARACTERS]
    lines = []
    for date in dates:
        if has_chats(corpus):
            chat = [{"role": "user", "content": prompt, "timestamp": date}]
            inputs = run.processor.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = run.processor(prompt, date, return_tensors="pt")
        written = continue_text(run.model, run.processor, inputs, NEW_TOKENS)
        lines.append(f"  [{date}] {one_line(written.strip(), LINE_CHARACTERS)}")
    print(f"\nAfter {one_line(prompt, LINE_CHARACTERS)!r}, it writes:", *lines, sep="\n")


def _early_and_late(config: Any) -> list[str]:
    first_us, last_us = config.time_range_us
    margin_us = (last_us - first_us) // 20
    times = np.array([first_us + margin_us, last_us - margin_us], dtype="datetime64[us]")
    if last_us - first_us > 30 * DAY_US:
        return np.datetime_as_string(times, unit="D").tolist()
    return np.datetime_as_string(times, unit="s", timezone="UTC").tolist()


def _next_command(config: Any, corpus: datasets.Dataset, folder: str) -> str:
    time = ["--time", _early_and_late(config)[1]] if config.uses_time else []
    if config.task in LABEL_COLUMNS:
        words = ["predict", folder, "--data", "new.csv", "--output", "labelled.csv"]
    elif config.task != TEXT:
        words = ["inspect", folder]
    elif has_chats(corpus):
        words = ["chat", folder, *time]
    else:
        words = ["generate", folder, *time, "--prompt", "The"]
    return shlex.join(["hf-timestamp", *words])


def print_outcome(run: FinishedRun) -> None:
    """The scores, the loss before and after, and whether the model uses the date."""
    print_scores(run.scores)
    print()
    if run.change is not None and FURTHER not in run.scores:
        events = "held-out" if run.change["is_unseen"] else "training"
        before, after = run.change["loss_before"], run.change["loss"]
        print(f"On a sample of the {events} events, training took the loss from {before:.3f} to {after:.3f}.")
    if not run.model.config.uses_time:
        print("This model is not given the date.")
    else:
        print(use_of_dates(run.scores) or "Nothing was held out, so there is no telling whether it uses the date.")
    if run.steps < FEW_STEPS:
        steps = "one step" if run.steps == 1 else f"{run.steps} steps"
        print(f"The run had only {steps}, so the weights learned little. For more, raise --max-steps, or add text.")


def print_ending(run: FinishedRun, corpus: datasets.Dataset, folder: str) -> None:
    """The outcome, an example at an early and a late date, and the next command."""
    config = run.model.config
    print_outcome(run)
    if config.task == TEXT and config.reads_dates and not run.is_sharded:  # that would need every process
        try:
            _print_example(run, corpus, _early_and_late(config))
        except (ValueError, TemplateError) as error:  # the checkpoint is whole, so the run has not failed
            print(f"\nNo example could be written: {error}")
    print(f"\nThe checkpoint is in {folder}. Next, try:\n  {_next_command(config, corpus, folder)}")
