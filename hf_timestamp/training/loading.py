"""How the commands load a model: on which device, in which dtype, and with which attention."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig, TrainingArguments

from ..settings import LoadSettings, RunSettings
from .processes import asks_for_fsdp


def best_device() -> torch.device:
    """The accelerator if there is one, or the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def choose_dtype(settings: LoadSettings, device: torch.device, is_frozen: bool) -> str | None:
    """The one that was asked for, or bfloat16 for a frozen backbone on a GPU that has it."""
    has_bfloat16 = device.type in ("mps", "xpu")
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return settings.dtype or ("bfloat16" if is_frozen and has_bfloat16 else None)


def loading_options(settings: LoadSettings, device: torch.device, dtype: str | None) -> dict[str, Any]:
    """The arguments of `from_pretrained`. Without a `dtype`, the weights keep their own."""
    options: dict[str, Any] = {"dtype": dtype or "auto"}
    if device.type != "cpu" or settings.load_in_4bit:
        options["device_map"] = {"": device}
    if settings.attn_implementation is not None:
        options["attn_implementation"] = settings.attn_implementation
    if settings.load_in_4bit:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    return options


def inference_options(settings: LoadSettings, device: torch.device) -> dict[str, Any]:
    """The arguments of `from_pretrained` for a model that is only run."""
    return loading_options(settings, device, choose_dtype(settings, device, is_frozen=True))


def training_options(settings: RunSettings, args: TrainingArguments) -> dict[str, Any]:
    """The arguments of `from_pretrained` for a model that is to be trained."""
    dtype = choose_dtype(settings, args.device, settings.has_frozen_base) or "float32"
    is_sharded = asks_for_fsdp(args)
    if settings.load_in_4bit and settings.lora_rank is None:
        raise ValueError("Weights of 4 bits cannot be trained. Add --lora.")
    if settings.load_in_4bit and is_sharded:
        raise ValueError("FSDP cannot shard weights of 4 bits. Drop --load-in-4bit, or launch without FSDP.")
    if dtype == "float16" and not settings.has_frozen_base:
        raise ValueError(
            "Weights of float16 cannot be trained. Add --lora, or give --fp16 in place of --dtype float16."
        )
    if "flash" in (settings.attn_implementation or "") and dtype == "float32" and args.mixed_precision == "no":
        raise ValueError("Flash attention needs half precision. Add --bf16 or --dtype bfloat16.")
    # FSDP moves each process's shards to its device, which need not have room for the whole model.
    return loading_options(settings, torch.device("cpu") if is_sharded else args.device, dtype)
