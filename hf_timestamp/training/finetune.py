"""One run: split a corpus, convert a model, train it, save it and score it. A comparison shares its set-up."""

import copy
import logging
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc
import torch
from transformers import TrainerCallback, TrainingArguments, set_seed

from ..conversion.convert import add_timestamps, is_converted
from ..conversion.extend import extend_timestamps
from ..conversion.trained_times import trained_spans
from ..conversion.update import freeze_past, open_update
from ..data.corpus import describe_corpus
from ..data.splits import split_corpus
from ..data.store import corpus_times, read_batches
from ..data.timelines import TimelineDataset
from ..modeling.configuration_timestamp import TimestampConfig
from ..modeling.hub import FURTHER, Scores, write_card
from ..modeling.integrations import without_peft_wrapper
from ..modeling.processing_timestamp import TimestampProcessor
from ..settings import SCORED_TOKENS, SPLIT_FRACTION, TRAINING_DEFAULTS, RunSettings
from .checkpoints import load_checkpoint
from .evaluation import evaluate, fit_context_length
from .further import Change, plan_further_training
from .loading import training_options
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
from .trainer import TimestampTrainer

logger = logging.getLogger(__name__)

# A run resumed with another value of one of these would be neither the old run nor the new one.
_FIXED_ON_RESUME = ("seed", "data_seed", "learning_rate", "lr_scheduler_type", "weight_decay", "optim")
BYTES_A_TOKEN = 4
# Where one time has more than `SCORED_TOKENS`, this many times are held out, if they are no more than this share.
WHOLE_TIMES = 3
WHOLE_TIMES_SHARE = 0.01


def training_defaults() -> dict[str, Any]:
    """Our defaults for `TrainingArguments`, on this machine."""
    on_this_machine = {
        "use_cpu": not torch.accelerator.is_available(),
        "dataloader_pin_memory": torch.cuda.is_available(),
    }
    return TRAINING_DEFAULTS | on_this_machine


def convert_causal_model(
    name: str, corpus: datasets.Dataset, settings: RunSettings, args: TrainingArguments, **conversion: Any
) -> tuple[Any, TimestampProcessor]:
    """`add_timestamps` as the commands call it. `conversion` outranks the `settings`."""
    arguments = settings.conversion_arguments() | training_options(settings, args) | conversion
    return add_timestamps(name, corpus=corpus, task="text-generation", start_token=True, **arguments)


def _other_modalities(model: Any) -> list[torch.nn.Module]:
    """What stands beside the decoder in a multimodal backbone, such as its vision tower. Text never reaches that."""
    decoder = model.get_decoder()
    holder = next(module for module in model.modules() if decoder in module.children())
    if holder in (model, model.backbone):
        return []
    return [module for module in holder.children() if module is not decoder]


def choose_trainable(model: Any, settings: RunSettings) -> Any:
    """The model with a LoRA adapter or a frozen backbone, if the settings ask for one."""
    unused = _other_modalities(without_peft_wrapper(model))
    for module in unused:
        module.requires_grad_(False)  # DDP would wait for its gradients
    if settings.freeze_backbone:
        if settings.lora_rank is not None:
            raise ValueError("Give --lora or --freeze-backbone, not both.")
        return model.freeze_backbone()
    if settings.lora_rank is None:
        return model
    if hasattr(model, "peft_config"):
        if (rank := model.active_peft_config.r) != settings.lora_rank:
            raise ValueError(f"This adapter has rank {rank}. Give --lora {rank} to train it further.")
        return model
    from peft import LoraConfig, get_peft_model  # it takes a second to import, which only adapters should cost

    unused_patterns = [rf"{re.escape(name)}\..*" for name, module in model.named_modules() if module in unused]
    config = LoraConfig(
        task_type="CAUSAL_LM" if model.can_generate() else None,
        target_modules="all-linear",
        exclude_modules="|".join(unused_patterns) or None,
        modules_to_save=None if model.can_generate() else ["label_head", "label_embedding"],
        r=settings.lora_rank,
        lora_alpha=2 * settings.lora_rank,
    )
    return get_peft_model(model, config)


def training_context_options(model: Any, settings: RunSettings, args: TrainingArguments) -> dict[str, Any]:
    """The arguments of `TimelineDataset` for a run's training split."""
    # A backbone already knows text without a date, so only the time channel needs hidden times to learn from.
    has_time_channel = model.config.mode != "ordinal" or model.config.generator is not None
    return {
        "context_length": fit_context_length(model, settings.context_length),
        "hide_times": has_time_channel and open_update(model) is None,
        "sampling": settings.sampling,
        "dropout": settings.time_dropout,
        "seed": args.seed if args.data_seed is None else args.data_seed,
    }


def check_room_for_dates(model: Any, contexts: TimelineDataset) -> None:
    """Refuses contexts that their written dates take beyond the backbone's positions."""
    if contexts.processor.write_date is None:
        return
    fullest = np.argsort(np.diff(contexts.starts))[-20:]
    try:
        fit_context_length(model, max(len(contexts[index]["input_ids"]) for index in fullest))
    except ValueError as error:
        raise ValueError(f"With the dates written in, a context is too long. {error} Lower --context-length.") from None


def build_trainer(
    model: Any, contexts: TimelineDataset, settings: RunSettings, args: TrainingArguments, **options: Any
) -> TimestampTrainer:
    """The trainer of a run on these `contexts`. The `options` are further arguments of `Trainer`."""
    check_room_for_dates(model, contexts)
    return TimestampTrainer(
        model=model,
        args=args,
        train_dataset=contexts,
        processing_class=contexts.processor,
        time_learning_rate=settings.time_learning_rate,
        angle_learning_rate=settings.angle_learning_rate,
        sampled_tokens=settings.sampled_tokens,
        **options,
    )


def finetune(
    name: str,
    corpus: datasets.Dataset,
    settings: RunSettings,
    args: TrainingArguments,
    *,
    resume: bool | str = False,
    overwrite: bool = False,
) -> tuple[Any, TimestampProcessor, Scores]:
    """Leaves a checkpoint in `args.output_dir`, and returns the scores of the splits that were kept from it.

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
        change = None
        if is_converted(name) and not trainer.is_fsdp_enabled:  # before training, that model is whole on a CPU
            change = Change(trainer, splits, settings, TimestampConfig.from_pretrained(name).time_range_us)
        trainer.train(resume)
        trainer.save_model(str(staging), _internal_call=True)  # a push waits for the scores

        scores = None
        try:
            scores = _score(trainer, splits, settings)
            if change is not None:
                scores[FURTHER] = change.measure()
        finally:  # a model that cannot be scored is still whole
            if args.should_save:
                trainer.state.save_to_json(staging / STATE_FILE)
                write_record(staging / RESULTS_FILE, scores or {})
                write_card(staging, TimestampConfig.from_pretrained(staging), scores, name=folder.resolve().name)
                finish_run(folder, run)
        if args.push_to_hub:
            trainer.push_folder(folder, "End of training")
    return trainer.model.eval(), trainer.processing_class, scores


def _prepare(
    name: str, corpus: datasets.Dataset, settings: RunSettings, args: TrainingArguments, resume: bool | str
) -> tuple[TimestampTrainer, datasets.DatasetDict, dict[str, Any]]:
    """The trainer, the splits, and the settings that tell this run from any other."""
    run = settings.to_dict() | {key: getattr(args, key) for key in _FIXED_ON_RESUME}
    del run["max_eval_contexts"], run["attn_implementation"]  # they change no weight, beyond rounding
    run["batch_size"] = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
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
        contexts = TimelineDataset(splits["train"], processor, **options)
        heldout = None
        if len(splits["heldout"]):
            heldout = TimelineDataset(splits["heldout"], processor, options["context_length"], dropout=0)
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
        model, processor = convert_causal_model(name, splits["train"], settings, args)
        return model, processor, splits
    asked_to_keep = None if settings.past is None else settings.past == "keep"
    keep_past, corpus = plan_further_training(TimestampConfig.from_pretrained(name), corpus, asked_to_keep)
    options = training_options(settings, args)
    if keep_past and settings.dtype is None and settings.lora_rank is None:
        options["dtype"] = "auto"  # these weights are saved again, and must not be rounded
    # A merge would round too.
    model, processor = load_checkpoint(name, merge=settings.lora_rank is None and not keep_past, **options)
    asked = settings.conversion_arguments()
    asked.pop("min_source_count", None)  # it holds for the new sources too
    if asked.get("write_date") is True and model.config.write_date is not None:
        del asked["write_date"]  # any format will do
    if fixed := [key for key, value in asked.items() if getattr(model.config, key, None) != value]:
        raise ValueError(f"{name} is already converted, so its {', '.join(fixed)} cannot be changed.")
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
