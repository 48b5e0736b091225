"""The whole job: split a corpus, convert a model, train it, save it and score it."""

import hashlib
import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from transformers import TrainingArguments, set_seed

from ..data.corpus import describe
from ..data.splits import split_corpus
from ..data.store import corpus_times
from ..data.timelines import TimelineDataset
from ..modeling import TimestampConfig, TimestampForCausalLM, TimestampProcessor
from ..modeling.cards import write_card
from .conversion import add_timestamps
from .evaluation import evaluate, fit_context
from .fitting import MIN_SOURCE_COUNT
from .growth import extend_timestamps
from .loading import best_device, is_converted, load_checkpoint
from .output_folder import check_folder, check_same_run, claim_folder, read_run
from .recipe import CAUSAL, Recipe, choose_trainable
from .records import RESULTS_FILE, write_record
from .trainer import TimestampTrainer

logger = logging.getLogger(__name__)

# A run resumed with another value of one of these would be neither the old run nor the new one.
_FIXED_ON_RESUME = ("seed", "data_seed", "learning_rate", "lr_scheduler_type", "weight_decay", "optim")
SCORED_TOKENS = 25_000

Scores = dict[str, dict[str, float]]


def _times_digest(corpus: datasets.Dataset) -> str:
    """The splits depend on the times alone, so these say whether a corpus splits as the training corpus did."""
    return hashlib.sha256(np.sort(corpus_times(corpus)).data).hexdigest()[:32]


def _start(name: str, recipe: Recipe, train: datasets.Dataset) -> tuple[Any, TimestampProcessor]:
    if not is_converted(name):
        return add_timestamps(name, corpus=train, **(CAUSAL | recipe.conversion))
    model, processor = load_checkpoint(name, merge=recipe.lora_rank is None, dtype=torch.float32)
    settings = dict(recipe.conversion)
    least = settings.pop("min_source_count", MIN_SOURCE_COUNT)
    if fixed := [key for key, value in settings.items() if getattr(model.config, key, None) != value]:
        raise ValueError(f"{name} is already converted, so its {', '.join(fixed)} cannot be changed.")
    extend_timestamps(model, processor, train, least)
    return model, processor


def finetune(
    name: str,
    corpus: datasets.Dataset,
    recipe: Recipe,
    args: TrainingArguments,
    resume: bool | str = False,
    overwrite: bool = False,
    max_eval_contexts: int | None = None,
) -> tuple[TimestampForCausalLM, TimestampProcessor, Scores]:
    """Leaves a checkpoint in `args.output_dir`, and returns the scores of the held-out and future splits.

    Args:
        name: A pretrained model to convert, or a checkpoint to train further.
        resume: True continues the output folder's run, if it has one. A path continues from that checkpoint.
        max_eval_contexts: Those scored in each split. By default, about `SCORED_TOKENS` tokens of them.
    """
    folder = Path(str(args.output_dir))
    check_folder(folder, name, bool(resume), overwrite)
    with args.main_process_first(desc="preparing"):
        splits = split_corpus(corpus, recipe.heldout_fraction, recipe.future_fraction)
        for split, part in splits.items():
            logger.info(f"  {split}: {describe(part)}")
        set_seed(args.seed)
        model, processor = _start(name, recipe, splits["train"])
        model = choose_trainable(model, recipe)
        length = fit_context(model, recipe.context_length)
        seed = args.seed if args.data_seed is None else args.data_seed
        contexts = TimelineDataset(splits["train"], processor, length, recipe.sampling, recipe.time_dropout, seed)
        validation = None
        if args.eval_strategy != "no":
            validation = TimelineDataset(splits["heldout"], processor, length, dropout=0)

    run = asdict(recipe) | {key: getattr(args, key) for key in _FIXED_ON_RESUME}
    run["batch_size"] = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    run |= {"corpus": corpus._fingerprint, "times": _times_digest(corpus), "model": Path(name).name}
    if resume:
        check_same_run(folder, run)
    trainer = TimestampTrainer(
        model=model,
        args=args,
        train_dataset=contexts,
        eval_dataset=validation,
        processing_class=processor,
        time_learning_rate=recipe.time_learning_rate,
        sampled_tokens=recipe.sampled_tokens,
    )
    trainer.accelerator.wait_for_everyone()  # every process has checked the folder before one of them writes to it
    if args.should_save:
        claim_folder(folder, run, bool(resume))
    trainer.accelerator.wait_for_everyone()
    trainer.train(resume)
    trainer.save_model(_internal_call=True)  # a push waits for the scores
    trainer.save_state()
    if trainer.is_fsdp_enabled:  # its processes would have to score the same number of batches
        trainer.accelerator.wait_for_everyone()
        model = load_checkpoint(folder)[0].to(args.device)

    if max_eval_contexts is None:
        max_eval_contexts = max(SCORED_TOKENS * len(contexts) // int(contexts.pieces.cost[-1]), 1)
    scores = {
        split: evaluate(model, processor, part, length, recipe.sampling, max_eval_contexts)
        for split, part in splits.items()
        if split != "train" and len(part)
    }
    if args.should_save:
        write_record(folder / RESULTS_FILE, scores)
        write_card(folder, TimestampConfig.from_pretrained(folder), scores)
    if args.push_to_hub:
        trainer.push_folder(folder, "End of training")
    return model.eval(), processor, scores


def unseen_parts(name: str, corpus: datasets.Dataset) -> dict[str, datasets.Dataset] | None:
    """The held-out and future splits that are not empty, or None if the checkpoint was not trained on this corpus."""
    run = read_run(name) or {}
    if run.get("times") != _times_digest(corpus):
        return None
    splits = split_corpus(corpus, run["heldout_fraction"], run["future_fraction"])
    return {split: part for split, part in splits.items() if split != "train" and len(part)}


def score_checkpoint(
    name: str, corpus: datasets.Dataset, whole: bool, context_length: int | None, max_contexts: int | None, seed: int
) -> Scores:
    """Scores a corpus; on the corpus that the checkpoint was trained on, only its held-out and future splits."""
    model, processor = load_checkpoint(name)
    model.to(best_device())
    run, parts = read_run(name) or {}, None if whole else unseen_parts(name, corpus)
    if parts == {}:
        logger.warning("The model was trained on all of this corpus, so this is a training loss.")
    length, sampling = context_length or run.get("context_length"), run.get("sampling", "consecutive")
    return {
        split: evaluate(model, processor, part, length, sampling, max_contexts, seed)
        for split, part in (parts or {"all": corpus}).items()
    }
