"""`hf-timestamp train`."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
from transformers import HfArgumentParser, TrainingArguments

from ..modeling.modeling_timestamp import TimestampForCausalLM
from ..modeling.processing_timestamp import TimestampProcessor
from ..settings import LORA_LEARNING_RATE, RunSettings, flag_fields
from ..training.checkpoints import saved_processor
from ..training.finetune import finetune, training_defaults
from ..training.output_folder import check_folder
from .common import given_flags, print_scores, read_corpus


def read_settings(options: Namespace) -> RunSettings:
    """The flags that were given, over the command's defaults."""
    given = {setting.name: getattr(options, setting.name) for setting in flag_fields() if setting.name in options}
    return RunSettings(**options.setting_defaults | given, given=tuple(given))


def read_training_arguments(options: Namespace, command_defaults: dict[str, Any]) -> TrainingArguments:
    """The flags that are transformers' own, over our defaults and the command's."""
    defaults = training_defaults() | command_defaults
    if "lora_rank" in options:
        defaults["learning_rate"] = LORA_LEARNING_RATE
    if getattr(options, "public", False):
        defaults["hub_private_repo"] = False
    parser = HfArgumentParser(TrainingArguments, prog=f"hf-timestamp {options.command}", usage="%(prog)s --help")
    parser.set_defaults(**defaults | given_flags(options, "output_dir", "max_steps", "seed"))
    return TrainingArguments(**vars(parser.parse_args(options.training_flags)))


def train(
    options: Namespace, get_corpus: Callable[[], datasets.Dataset], command_defaults: dict[str, Any]
) -> tuple[TimestampForCausalLM, TimestampProcessor] | None:
    """Trains and prints the scores. Returns the model on the main process only."""
    args = read_training_arguments(options, command_defaults)
    resume = options.resume or args.resume_from_checkpoint or False
    if str(resume).lower() in ("true", "latest"):
        resume = True
    overwrite = options.overwrite_output_dir
    check_folder(Path(options.output_dir), options.model, bool(resume), overwrite)  # before the corpus is read
    model, processor, scores = finetune(
        options.model, get_corpus(), read_settings(options), args, resume=resume, overwrite=overwrite
    )
    if args.process_index != 0:
        return None
    print_scores(scores)
    print(f"\nThe checkpoint is in {options.output_dir}")
    return model, processor


def run(options: Namespace) -> None:
    train(options, lambda: read_corpus(options, saved_processor(options.model)), command_defaults={})
