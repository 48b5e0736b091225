"""One run: split a corpus, convert a model, train it, save it and score it. A comparison shares its set-up."""

import copy
import logging
import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow.compute as pc
import torch
from transformers import TrainerCallback, TrainingArguments, set_seed

from ..conversion.convert import is_converted
from ..conversion.extend import extend_timestamps
from ..conversion.trained_times import trained_spans
from ..conversion.update import freeze_past, open_update
from ..data.contexts import Contexts
from ..data.corpus import describe_corpus
from ..data.splits import split_corpus
from ..data.store import corpus_times, read_batches
from ..data.timelines import TimelineDataset
from ..modeling.configuration_timestamp import TimestampConfig
from ..modeling.hub import FURTHER, Scores, write_card
from ..modeling.processing_timestamp import TimestampProcessor
from ..settings import MAX_EPOCHS, MIN_STEPS, SCORED_TOKENS, SPLIT_FRACTION, TRAINING_DEFAULTS, RunSettings
from .change import Change
from .evaluation import evaluate
from .further import load_for_further_training
from .output_folder import (
    RESULTS_FILE,
    RUN_FILE,
    STAGING,
    STATE_FILE,
    check_folder,
    check_same_run,
    finish_run,
    locked,
    read_run,
    start_run,
    working_folder,
    write_record,
)
from .processes import first_process_first
from .progress import show_progress
from .tasks import convert_model, find_labels, fit_context_length, make_contexts
from .trainable import choose_trainable
from .trainer import TimestampTrainer

logger = logging.getLogger(__name__)

# A run resumed with another value of one of these would be neither the old run nor the new one.
_FIXED_ON_RESUME = ("seed", "data_seed", "learning_rate", "lr_scheduler_type", "weight_decay", "optim")
BYTES_A_TOKEN = 4
# Where one time has more than `SCORED_TOKENS`, this many times are held out, if they are no more than this share.
WHOLE_TIMES = 3
WHOLE_TIMES_SHARE = 0.01


class FinishedRun(NamedTuple):
    """What `finetune` leaves. `change` is the loss before and after, which a run lacks if it `is_sharded` by FSDP."""

    model: Any
    processor: TimestampProcessor
    scores: Scores
    change: dict[str, float] | None
    is_sharded: bool
    steps: int


def training_defaults() -> dict[str, Any]:
    """Our defaults for `TrainingArguments`, on this machine."""
    on_this_machine = {
        "use_cpu": not torch.accelerator.is_available(),
        "dataloader_pin_memory": torch.cuda.is_available(),
    }
    return TRAINING_DEFAULTS | on_this_machine


def training_context_options(model: Any, settings: RunSettings, args: TrainingArguments) -> dict[str, Any]:
    """The arguments of `make_contexts` for a run's training split."""
    # A backbone already knows text without a date, so only the time channel needs hidden times to learn from.
    has_time_channel = model.config.mode != "ordinal" or model.config.generator is not None
    return {
        "context_length": settings.context_length,
        "hide_times": has_time_channel and open_update(model) is None,
        "sampling": settings.sampling,
        "dropout": settings.time_dropout,
        "seed": args.seed if args.data_seed is None else args.data_seed,
    }


def check_room_for_dates(model: Any, contexts: Contexts) -> None:
    """Refuses contexts that their written dates take beyond the backbone's positions."""
    if contexts.processor.write_date is None:
        return
    fullest = np.lexsort((contexts.lengths, np.diff(contexts.starts)))[-20:]
    try:
        fit_context_length(model, max(len(contexts[index]["input_ids"]) for index in fullest))
    except ValueError as error:
        raise ValueError(f"With the dates written in, a context is too long. {error} Lower --context-length.") from None


def _total_batch_size(args: TrainingArguments) -> int:
    return args.train_batch_size * args.gradient_accumulation_steps * args.world_size


def _steps_an_epoch(contexts: Contexts, args: TrainingArguments) -> int:
    return math.ceil(len(contexts) / _total_batch_size(args))


def _enough_epochs(contexts: Contexts, args: TrainingArguments) -> float:
    """A pass over a few hundred chats or labels is too few steps to learn from. Plain text takes one in any case."""
    if isinstance(contexts, TimelineDataset) and contexts.labels is None:
        return args.num_train_epochs
    return min(math.ceil(MIN_STEPS / _steps_an_epoch(contexts, args)), MAX_EPOCHS)


def build_trainer(
    model: Any, contexts: Contexts, settings: RunSettings, args: TrainingArguments, **options: Any
) -> TimestampTrainer:
    """The trainer of a run on these `contexts`. The `options` are further arguments of `Trainer`."""
    check_room_for_dates(model, contexts)
    if settings.chooses_epochs:
        args.num_train_epochs = _enough_epochs(contexts, args)
    steps = args.max_steps if args.max_steps > 0 else args.num_train_epochs * _steps_an_epoch(contexts, args)
    if steps <= 1:
        args = copy.copy(args)
        args.warmup_steps = 0  # a warm-up starts at a rate of zero, so this run would change no weight
    trainer = TimestampTrainer(
        model=model,
        args=args,
        train_dataset=contexts,
        processing_class=contexts.processor,
        time_learning_rate=settings.time_learning_rate,
        angle_learning_rate=settings.angle_learning_rate,
        sampled_tokens=settings.sampled_tokens,
        **options,
    )
    show_progress(trainer)
    return trainer


def finetune(
    name: str,
    corpus: datasets.Dataset,
    settings: RunSettings,
    args: TrainingArguments,
    *,
    resume: bool | str = False,
    overwrite: bool = False,
) -> FinishedRun:
    """Leaves a checkpoint in `args.output_dir`, and scores the splits that were kept from it.

    Args:
        name: A pretrained model to convert, or a checkpoint to train further.
        corpus: From `load_corpus`.
        settings, args: Those of the run.
        resume: True continues the output folder's run, if it has one. A path continues from that checkpoint.
        overwrite: Replaces the output folder's run, once the new one is whole.
    """
    folder = Path(str(args.output_dir))
    check_folder(folder, name, bool(resume), overwrite)
    with locked(folder) if args.process_index == 0 else nullcontext():
        check_folder(folder, name, bool(resume), overwrite)  # another run may have finished in between
        working = working_folder(folder, bool(resume), overwrite)
        staging = folder / STAGING
        args = copy.copy(args)
        args.output_dir = str(working)
        args.hub_model_id = args.hub_model_id or folder.absolute().name
        trainer, splits, run = _prepare(name, corpus, settings, args, resume)
        trainer.accelerator.wait_for_everyone()  # every process has checked the folder before one of them writes to it
        if args.should_save:
            start_run(folder, working, run, bool(resume))
        trainer.accelerator.wait_for_everyone()
        parent = TimestampConfig.from_pretrained(name) if is_converted(name) else None
        old_range_us = parent.time_range_us if parent and parent.task == trainer.model.config.task else None
        # Before training, a model under FSDP is whole on a CPU.
        change = None if trainer.is_fsdp_enabled else Change(trainer, splits, settings, old_range_us)
        trainer.train(resume)
        trainer.save_model(str(staging), _internal_call=True)  # a push waits for the scores

        scores = None
        try:
            scores = _score(trainer, splits, settings)
            changed = None if change is None else change.measure()
            if changed is not None and old_range_us is not None:
                scores[FURTHER] = changed
        finally:  # a model that cannot be scored is still whole
            if args.should_save:
                trainer.state.save_to_json(staging / STATE_FILE)
                write_record(staging / RESULTS_FILE, scores or {})
                write_card(staging, TimestampConfig.from_pretrained(staging), scores, name=folder.resolve().name)
                finish_run(folder, run)
        if args.push_to_hub:
            trainer.push_folder(folder, "End of training")
    model, steps = trainer.model.eval(), trainer.state.global_step
    return FinishedRun(model, trainer.processing_class, scores, changed, trainer.is_fsdp_enabled, steps)


def _prepare(
    name: str, corpus: datasets.Dataset, settings: RunSettings, args: TrainingArguments, resume: bool | str
) -> tuple[TimestampTrainer, datasets.DatasetDict, dict[str, Any]]:
    """The trainer, the splits, and the settings that tell this run from any other."""
    run = settings.to_dict() | {key: getattr(args, key) for key in _FIXED_ON_RESUME}
    del run["max_eval_contexts"], run["attn_implementation"]  # they change no weight, beyond rounding
    run["batch_size"] = _total_batch_size(args)
    run |= {"corpus": corpus._fingerprint, "model": Path(name).name}
    if isinstance(resume, str):
        if read_run(resume) is None:
            raise ValueError(f"{resume} is not a checkpoint of a run of this command. To start from it, use --model.")
        check_same_run(Path(resume), run)
    if resume:
        check_same_run(Path(str(args.output_dir)), run)

    with first_process_first(args):
        set_seed(args.seed)
        model, processor, splits = _model_and_splits(name, corpus, settings, args)
        if open_update(model) is None or settings.lora_rank is not None:
            model = choose_trainable(model, settings)
        if open_update(model) is not None:
            freeze_past(model)
        options = training_context_options(model, settings, args)
        contexts = make_contexts(model, processor, splits["train"], **options)
        heldout = None
        if len(splits["heldout"]):
            heldout = make_contexts(
                model, processor, splits["heldout"], settings.context_length, "consecutive", dropout=0
            )
    if heldout is None and args.eval_strategy != "no":
        raise ValueError("--eval-strategy needs held-out events, and there are none. Raise --heldout-fraction.")
    trainer = build_trainer(model, contexts, settings, args, eval_dataset=heldout, callbacks=[_RecordRun(run)])
    return trainer, splits, run


def _model_and_splits(
    name: str, corpus: datasets.Dataset, settings: RunSettings, args: TrainingArguments
) -> tuple[Any, TimestampProcessor, datasets.DatasetDict]:
    """The model, its processor, and splits whose held-out and future events it has never seen."""
    if not is_converted(name):
        if settings.past == "keep":
            raise ValueError(f"{name} has no time channel yet, so it has no past to keep. Leave out --past.")
        splits = _split(corpus, settings, trained_us=[])
        model, processor = convert_model(name, splits["train"], find_labels(corpus), settings, args)
        return model, processor, splits
    model, processor, corpus, keep_past = load_for_further_training(name, corpus, settings, args)
    splits = _split(corpus, settings, trained_spans(model))
    extend_timestamps(
        model,
        processor,
        splits["train"],
        settings.min_source_count,
        keep_past=keep_past,
        update_rank=settings.update_rank,
    )
    return model, processor, splits


def _split(corpus: datasets.Dataset, settings: RunSettings, trained_us: list[list[int]]) -> datasets.DatasetDict:
    heldout = _scored_share(corpus) if settings.heldout_fraction is None else settings.heldout_fraction
    splits = split_corpus(corpus, heldout, settings.future_fraction, trained_us=trained_us)
    for name, part in splits.items():
        if len(part):
            logger.info(f"  {name}: {describe_corpus(part)}")
    if heldout and not len(splits["heldout"]):
        logger.warning(
            "Nothing is held out, so that split gets no score: each time is the first or the last, has too many of the "
            "events, or was trained on before."
        )
    return splits


def _scored_share(corpus: datasets.Dataset) -> float:
    """The share of a corpus that is enough to score. The model never learns what is held out."""
    size = sum(pc.sum(pc.binary_length(batch["text"])).as_py() or 0 for batch in read_batches(corpus))
    whole_times = min(WHOLE_TIMES / len(np.unique(corpus_times(corpus))), WHOLE_TIMES_SHARE)
    return min(max(SCORED_TOKENS * BYTES_A_TOKEN / max(size, 1), whole_times), SPLIT_FRACTION)


class _RecordRun(TrainerCallback):
    """Puts the run's settings in each checkpoint, so that it resumes only as the same run, wherever it is copied."""

    def __init__(self, run: dict[str, Any]) -> None:
        self.run = run

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save:
            write_record(Path(args.output_dir, f"checkpoint-{state.global_step}", RUN_FILE), self.run)


def _score(trainer: TimestampTrainer, splits: datasets.DatasetDict, settings: RunSettings) -> Scores:
    model, contexts = trainer.model, trainer.train_dataset
    max_contexts = settings.max_eval_contexts
    if max_contexts is None and (settings.heldout_fraction or settings.future_fraction):
        max_contexts = max(SCORED_TOKENS * len(contexts) // contexts.num_tokens, 1)
    return {
        name: evaluate(model, contexts.processor, part, settings.context_length, settings.sampling, max_contexts)
        for name, part in splits.items()
        if name != "train" and len(part)
    }
