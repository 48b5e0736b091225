"""`hf-timestamp train`."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import datasets
from transformers import HfArgumentParser, TrainingArguments

from ..modeling import TimestampForCausalLM, TimestampProcessor
from ..training.finetune import finetune
from ..training.loading import saved_processor
from ..training.output_folder import check_folder
from ..training.recipe import LORA_LEARNING_RATE, TRAINING_DEFAULTS, Recipe
from .common import given, print_scores, read_corpus


def training_arguments(options: Namespace, defaults: dict[str, Any]) -> TrainingArguments:
    parser = HfArgumentParser(TrainingArguments, prog=f"hf-timestamp {options.command}", usage="%(prog)s --help")
    if options.lora_rank is not None:
        defaults = defaults | {"learning_rate": LORA_LEARNING_RATE}
    if getattr(options, "public", False):
        defaults = defaults | {"hub_private_repo": False}
    parser.set_defaults(**(TRAINING_DEFAULTS | defaults | given(options, "output_dir", "max_steps", "seed")))
    return TrainingArguments(**vars(parser.parse_args(options.training_flags)))


def read_recipe(options: Namespace) -> Recipe:
    conversion = given(options, "mode", "cycles", "drift_turns", "lexicon_size", "angles", "min_source_count")
    conversion |= {
        name: value for name in ("generator", "time_scales", "unordered") if (value := vars(options).get(name))
    }
    if options.time_encoding:
        conversion["encoding"] = options.time_encoding
    return Recipe(conversion, **given(options, *(field.name for field in fields(Recipe)[1:])))


def train(
    options: Namespace, read: Callable[[], datasets.Dataset], defaults: dict[str, Any]
) -> tuple[TimestampForCausalLM, TimestampProcessor] | None:
    """Trains and prints the scores. Returns the model on the main process only."""
    args = training_arguments(options, defaults)
    resume = options.resume or args.resume_from_checkpoint or False
    if str(resume).lower() in ("true", "latest"):
        resume = True
    check_folder(Path(options.output_dir), options.model, bool(resume), options.overwrite_output_dir)
    recipe = read_recipe(options)
    model, processor, scores = finetune(
        options.model, read(), recipe, args, resume, options.overwrite_output_dir, options.max_eval_contexts
    )
    if args.process_index:
        return None
    print_scores(scores)
    print(f"\nThe checkpoint is in {options.output_dir}")
    return model, processor


def run(options: Namespace) -> None:
    train(options, lambda: read_corpus(options, saved_processor(options.model)), {})
