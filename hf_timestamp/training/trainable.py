"""Which of a model's weights a run trains."""

import re
from typing import Any

import torch

from ..modeling.integrations import without_peft_wrapper
from ..settings import RunSettings

# The parts of a classifier that a pretrained model may lack, so that an adapter must hold them whole.
NEW_HEAD_PARTS = ("label_head", "label_embedding", "classifier", "score", "pre_classifier", "pooler", "head")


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
    head_parts = []
    if model.config.task.endswith("classification"):
        holders = (model, model.backbone, model.base_model)
        head_parts = [name for holder in holders for name, _ in holder.named_children() if name in NEW_HEAD_PARTS]
    config = LoraConfig(
        task_type="CAUSAL_LM" if model.can_generate() else None,
        target_modules="all-linear",
        exclude_modules="|".join(unused_patterns) or None,
        modules_to_save=list(dict.fromkeys(head_parts)) or None,
        r=settings.lora_rank,
        lora_alpha=2 * settings.lora_rank,
    )
    return get_peft_model(model, config)
