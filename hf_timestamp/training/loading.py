"""Opens our checkpoints and adapters with the installed code."""

import os
from importlib.util import find_spec
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoModelForTokenClassification

from ..modeling import TASKS, TimestampConfig, TimestampForCausalLM, TimestampProcessor
from ..modeling.adapters import load_base
from ..modeling.series_base import SeriesConfig


def is_converted(name_or_path: str | os.PathLike, **hub_kwargs: Any) -> bool:
    return isinstance(AutoConfig.from_pretrained(name_or_path, trust_remote_code=False, **hub_kwargs), TimestampConfig)


def saved_processor(name_or_path: str | os.PathLike | None) -> TimestampProcessor | None:
    """That of a checkpoint of ours, and None for any other model."""
    if name_or_path is None or not is_converted(name_or_path):
        return None
    return TimestampProcessor.from_pretrained(name_or_path)


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def require_peft() -> None:
    if find_spec("peft") is None:
        raise ValueError("Adapters need the `peft` package. Install the `lora` extra, or run: pip install peft")


def _require_converted(name_or_path: str | os.PathLike) -> None:
    if not is_converted(name_or_path):
        raise ValueError(f"{name_or_path} has no time channel. Make a checkpoint with `hf-timestamp train`.")


def load_any_model(name_or_path: str | os.PathLike) -> Any:
    """A checkpoint, an adapter or a series model, with the head that it was saved with."""
    config = AutoConfig.from_pretrained(name_or_path, trust_remote_code=False)
    if isinstance(config, SeriesConfig):
        return AutoModel.from_pretrained(name_or_path)
    _require_converted(name_or_path)
    return TASKS.get(config.task, AutoModelForTokenClassification).from_pretrained(name_or_path)


def load_checkpoint(
    name_or_path: str | os.PathLike, merge: bool = True, **kwargs: Any
) -> tuple[Any, TimestampProcessor]:
    """A causal model and its processor. An adapter is merged, or with `merge=False` ready to train further."""
    _require_converted(name_or_path)
    config, processor = TimestampConfig.from_pretrained(name_or_path), TimestampProcessor.from_pretrained(name_or_path)
    if config.task != TimestampForCausalLM.task:
        raise ValueError(f"{name_or_path} is a model for {config.task}, and this command needs a causal one.")
    if config.adapter_base is None:
        return TimestampForCausalLM.from_pretrained(name_or_path, **kwargs), processor
    require_peft()
    from peft import PeftConfig, PeftModel

    base = load_base(TimestampForCausalLM, config, name_or_path, **kwargs)
    adapter_config = PeftConfig.from_pretrained(name_or_path)
    adapter_config.base_model_name_or_path = None  # the folder may have moved
    model = PeftModel.from_pretrained(base, name_or_path, config=adapter_config, is_trainable=not merge)
    return model.merge_and_unload().requires_grad_(True) if merge else model, processor
