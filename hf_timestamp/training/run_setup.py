"""What every run needs before its first step: the arguments, the model, the contexts and the trainer."""

from typing import Any

import datasets
import torch
from transformers import TrainingArguments

from ..conversion.convert import add_timestamps
from ..data.timelines import TimelineDataset
from ..modeling.processing_timestamp import TimestampProcessor
from ..settings import TRAINING_DEFAULTS, RunSettings
from .evaluation import fit_context_length
from .trainer import TimestampTrainer


def training_defaults() -> dict[str, Any]:
    """Our defaults for `TrainingArguments`, on this machine."""
    on_this_machine = {
        "use_cpu": not torch.accelerator.is_available(),
        "dataloader_pin_memory": torch.cuda.is_available(),
    }
    return TRAINING_DEFAULTS | on_this_machine


def convert_causal_model(
    name: str, corpus: datasets.Dataset, settings: RunSettings, **conversion: Any
) -> tuple[Any, TimestampProcessor]:
    """`add_timestamps` as the commands call it. `conversion` outranks the `settings`."""
    arguments = settings.conversion_arguments() | conversion
    return add_timestamps(name, corpus=corpus, task="text-generation", start_token=True, **arguments)


def choose_trainable(model: Any, settings: RunSettings) -> Any:
    """The model with a LoRA adapter or a frozen backbone, if the settings ask for one."""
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

    config = LoraConfig(
        task_type="CAUSAL_LM" if model.can_generate() else None,
        target_modules="all-linear",
        modules_to_save=None if model.can_generate() else ["label_head"],
        r=settings.lora_rank,
        lora_alpha=2 * settings.lora_rank,
    )
    return get_peft_model(model, config)


def training_context_options(model: Any, settings: RunSettings, args: TrainingArguments) -> dict[str, Any]:
    """The arguments of `TimelineDataset` for a run's training split."""
    return {
        "context_length": fit_context_length(model, settings.context_length),
        "sampling": settings.sampling,
        "dropout": settings.time_dropout,
        "seed": args.seed if args.data_seed is None else args.data_seed,
    }


def build_trainer(
    model: Any, contexts: TimelineDataset, settings: RunSettings, args: TrainingArguments, **options: Any
) -> TimestampTrainer:
    """The trainer of a run on these `contexts`. The `options` are further arguments of `Trainer`."""
    return TimestampTrainer(
        model=model,
        args=args,
        train_dataset=contexts,
        processing_class=contexts.processor,
        time_learning_rate=settings.time_learning_rate,
        sampled_tokens=settings.sampled_tokens,
        **options,
    )
