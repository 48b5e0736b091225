"""The whole job: split a corpus, convert a model, train it, save it and score it."""

import logging
from contextlib import nullcontext
from copy import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc
import torch
from transformers import TrainerCallback, TrainingArguments, set_seed

from ..data.corpus import describe
from ..data.splits import split_corpus
from ..data.store import corpus_times, read_batches
from ..data.timelines import TimelineDataset
from ..modeling import TimestampConfig, TimestampForCausalLM, TimestampProcessor
from ..modeling.cards import write_card
from .conversion import add_timestamps
from .evaluation import evaluate, fit_context
from .fitting import MIN_SOURCE_COUNT
from .growth import extend_timestamps
from .loading import best_device, is_converted, load_checkpoint
from .output_folder import (
    RUN_FILE,
    STAGING,
    check_folder,
    check_same_run,
    finish_run,
    locked,
    read_run,
    start_run,
    working_folder,
)
from .recipe import CAUSAL, Recipe, choose_trainable
from .records import RESULTS_FILE, write_record
from .trained_times import trained_spans, unseen_parts
from .trainer import TimestampTrainer

logger = logging.getLogger(__name__)

# A run resumed with another value of one of these would be neither the old run nor the new one.
_FIXED_ON_RESUME = ("seed", "data_seed", "learning_rate", "lr_scheduler_type", "weight_decay", "optim")
SCORED_TOKENS, BYTES_A_TOKEN = 25_000, 4
MOST_HELD_OUT = 0.05
# Where one time has more than `SCORED_TOKENS`, this many times are held out, if they are no more than this share.
WHOLE_TIMES, WHOLE_TIMES_SHARE = 3, 0.01

Scores = dict[str, dict[str, float]]


def scored_share(corpus: datasets.Dataset) -> float:
    """The share of a corpus that is enough to score. The model never learns what is held out."""
    size = sum(pc.sum(pc.binary_length(batch["text"])).as_py() or 0 for batch in read_batches(corpus))
    whole_times = min(WHOLE_TIMES / len(np.unique(corpus_times(corpus))), WHOLE_TIMES_SHARE)
    return min(max(SCORED_TOKENS * BYTES_A_TOKEN / max(size, 1), whole_times), MOST_HELD_OUT)


def _split(corpus: datasets.Dataset, recipe: Recipe, trained_us: list[list[int]]) -> datasets.DatasetDict:
    heldout = scored_share(corpus) if recipe.heldout_fraction is None else recipe.heldout_fraction
    splits = split_corpus(corpus, heldout, recipe.future_fraction or 0.0, trained_us=trained_us)
    for name, part in splits.items():
        if len(part):
            logger.info(f"  {name}: {describe(part)}")
    if heldout and not len(splits["heldout"]):
        logger.warning(
            "Nothing is held out, so that split gets no score: each time is the first or the last, has too many of the "
            "events, or was trained on before."
        )
    return splits


def _start(name: str, recipe: Recipe, corpus: datasets.Dataset) -> tuple[Any, TimestampProcessor, datasets.DatasetDict]:
    """The model, its processor, and splits whose held-out and future events it has never seen."""
    if not is_converted(name):
        splits = _split(corpus, recipe, trained_us=[])
        return *add_timestamps(name, corpus=splits["train"], **(CAUSAL | recipe.conversion)), splits
    model, processor = load_checkpoint(name, merge=recipe.lora_rank is None, dtype=torch.float32)
    settings = dict(recipe.conversion)
    least = settings.pop("min_source_count", MIN_SOURCE_COUNT)
    if fixed := [key for key, value in settings.items() if getattr(model.config, key, None) != value]:
        raise ValueError(f"{name} is already converted, so its {', '.join(fixed)} cannot be changed.")
    splits = _split(corpus, recipe, trained_spans(model))
    extend_timestamps(model, processor, splits["train"], least)
    return model, processor, splits


class _RecordRun(TrainerCallback):
    """Puts the run's settings in each checkpoint, so that it resumes only as the same run, wherever it is copied."""

    def __init__(self, run: dict[str, Any]) -> None:
        self.run = run

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save:
            write_record(Path(args.output_dir, f"checkpoint-{state.global_step}", RUN_FILE), self.run)


def finetune(
    name: str,
    corpus: datasets.Dataset,
    recipe: Recipe,
    args: TrainingArguments,
    resume: bool | str = False,
    overwrite: bool = False,
    max_eval_contexts: int | None = None,
) -> tuple[TimestampForCausalLM, TimestampProcessor, Scores]:
    """Leaves a checkpoint in `args.output_dir`, and returns the scores of the splits that were kept from it.

    Args:
        name: A pretrained model to convert, or a checkpoint to train further.
        resume: True continues the output folder's run, if it has one. A path continues from that checkpoint.
        max_eval_contexts: Those scored in each split. By default all, or about `SCORED_TOKENS` tokens of them if the
            recipe sets the splits' sizes.
    """
    folder = Path(str(args.output_dir))
    check_folder(folder, name, bool(resume), overwrite)
    with locked(folder) if args.process_index == 0 else nullcontext():
        check_folder(folder, name, bool(resume), overwrite)  # another run may have finished in between
        working, staging = working_folder(folder, bool(resume), overwrite), folder / STAGING
        args = copy(args)
        args.output_dir, args.hub_model_id = str(working), args.hub_model_id or folder.absolute().name
        trainer, splits, run = _prepare(name, corpus, recipe, args, resume)
        trainer.accelerator.wait_for_everyone()  # every process has checked the folder before one of them writes to it
        if args.should_save:
            start_run(folder, working, run, bool(resume))
        trainer.accelerator.wait_for_everyone()
        trainer.train(resume)
        trainer.save_model(str(staging), _internal_call=True)  # a push waits for the scores

        scores = None
        try:
            model, scores = _score(trainer, staging, splits, recipe, max_eval_contexts)
        finally:  # a model that cannot be scored is still whole
            if args.should_save:
                trainer.state.save_to_json(staging / "trainer_state.json")
                write_record(staging / RESULTS_FILE, scores or {})
                write_card(staging, TimestampConfig.from_pretrained(staging), scores, name=folder.resolve().name)
                finish_run(folder, run)
        if args.push_to_hub:
            trainer.push_folder(folder, "End of training")
    return model.eval(), trainer.processing_class, scores


def _prepare(
    name: str, corpus: datasets.Dataset, recipe: Recipe, args: TrainingArguments, resume: bool | str
) -> tuple[TimestampTrainer, datasets.DatasetDict, dict[str, Any]]:
    """The trainer, the splits, and the settings that tell this run from any other."""
    run = asdict(recipe) | {key: getattr(args, key) for key in _FIXED_ON_RESUME}
    run["batch_size"] = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    run |= {"corpus": corpus._fingerprint, "model": Path(name).name}
    if isinstance(resume, str):
        if read_run(resume) is None:
            raise ValueError(f"{resume} is not a checkpoint of a run of this command. To start from it, use --model.")
        check_same_run(Path(resume), run)
    if resume:
        check_same_run(Path(str(args.output_dir)), run)

    with args.main_process_first(desc="preparing"):
        set_seed(args.seed)
        model, processor, splits = _start(name, recipe, corpus)
        model = choose_trainable(model, recipe)
        length = fit_context(model, recipe.context_length)
        seed = args.seed if args.data_seed is None else args.data_seed
        contexts = TimelineDataset(splits["train"], processor, length, recipe.sampling, recipe.time_dropout, seed)
        heldout = TimelineDataset(splits["heldout"], processor, length, dropout=0) if len(splits["heldout"]) else None
    if heldout is None and args.eval_strategy != "no":
        raise ValueError("--eval-strategy needs held-out events, and there are none. Raise --heldout-fraction.")
    trainer = TimestampTrainer(
        model=model,
        args=args,
        train_dataset=contexts,
        eval_dataset=heldout,
        processing_class=processor,
        callbacks=[_RecordRun(run)],
        time_learning_rate=recipe.time_learning_rate,
        sampled_tokens=recipe.sampled_tokens,
    )
    return trainer, splits, run


def _score(
    trainer: TimestampTrainer, saved: Path, splits: datasets.DatasetDict, recipe: Recipe, max_contexts: int | None
) -> tuple[Any, Scores]:
    model, contexts = trainer.model, trainer.train_dataset
    if trainer.is_fsdp_enabled:  # its processes would have to score the same number of batches
        trainer.accelerator.wait_for_everyone()
        model = load_checkpoint(saved)[0].to(trainer.args.device)
        trainer.accelerator.wait_for_everyone()
    if max_contexts is None and (recipe.heldout_fraction or recipe.future_fraction):
        max_contexts = max(SCORED_TOKENS * len(contexts) // int(contexts.pieces.cost[-1]), 1)
    return model, {
        name: evaluate(model, trainer.processing_class, part, recipe.context_length, recipe.sampling, max_contexts)
        for name, part in splits.items()
        if name != "train" and len(part)
    }


def score_checkpoint(
    name: str, corpus: datasets.Dataset, whole: bool, context_length: int | None, max_contexts: int | None, seed: int
) -> Scores:
    """Scores the events that a checkpoint cannot have seen. With `whole`, or if there are none, "all" of them."""
    model, processor = load_checkpoint(name)
    model.to(best_device())
    parts = {"all": corpus}
    if not whole and trained_spans(model):
        unseen = unseen_parts(model, corpus)
        left_out = len(corpus) - sum(map(len, unseen.values()))
        if not unseen:
            logger.warning("Every event is from a time that the model was trained on, so this is no unseen score.")
        elif left_out:
            logger.info(f"Left out {left_out:,} events from times that the model was trained on. --all scores them.")
        parts = unseen or parts
    run = read_run(name) or {}
    length, sampling = context_length or run.get("context_length"), run.get("sampling", "consecutive")
    return {
        split: evaluate(model, processor, part, length, sampling, max_contexts, seed) for split, part in parts.items()
    }
