"""The settings of a run, and which weights they train."""

from dataclasses import dataclass
from typing import Any

import torch

from .loading import require_peft
from .trainer import TIME_LEARNING_RATE

# Where the stock defaults do not suit a pretrained model with a fresh time channel.
TRAINING_DEFAULTS = {
    "num_train_epochs": 1.0,
    "warmup_steps": 0.05,
    "logging_steps": 10,
    "save_total_limit": 2,
    "hub_private_repo": True,
    "ddp_find_unused_parameters": False,
    "use_cpu": not torch.accelerator.is_available(),
    "dataloader_pin_memory": torch.cuda.is_available(),
}
CAUSAL: dict[str, Any] = {"task": "text-generation", "start_token": True}
LORA_LEARNING_RATE = 3e-4


@dataclass(frozen=True)
class Recipe:
    """The settings of a run that are not `TrainingArguments`. `conversion` goes to `add_timestamps`."""

    conversion: dict[str, Any]
    context_length: int | None = None
    sampling: str = "consecutive"
    time_dropout: float = 0.1
    time_learning_rate: float = TIME_LEARNING_RATE
    sampled_tokens: int | None = None
    lora_rank: int | None = None
    freeze_backbone: bool = False
    heldout_fraction: float | None = None  # None leaves it to the command
    future_fraction: float | None = None


def choose_trainable(model: Any, recipe: Recipe) -> Any:
    """The model with a LoRA adapter or a frozen backbone, if the recipe has one."""
    if recipe.freeze_backbone:
        if recipe.lora_rank is not None:
            raise ValueError("Give --lora or --freeze-backbone, not both.")
        return model.freeze_backbone()
    if recipe.lora_rank is None:
        return model
    if hasattr(model, "peft_config"):
        if (rank := model.active_peft_config.r) != recipe.lora_rank:
            raise ValueError(f"This adapter has rank {rank}. Give --lora {rank} to train it further.")
        return model
    require_peft()
    from peft import LoraConfig, get_peft_model

    task, saved = ("CAUSAL_LM", None) if model.can_generate() else (None, ["label_head"])
    sizes = {"r": recipe.lora_rank, "lora_alpha": 2 * recipe.lora_rank}
    return get_peft_model(
        model, LoraConfig(task_type=task, target_modules="all-linear", modules_to_save=saved, **sizes)
    )
