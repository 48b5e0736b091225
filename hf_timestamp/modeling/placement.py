"""Where a model's weights lie, and in what form: spread over devices, offloaded, quantised or sharded."""

from typing import Any

import torch
from torch import Tensor, nn

# Trainer, Accelerate, PEFT and TRL look for these on the outermost model.
QUANTISATION_ATTRIBUTES = (
    "hf_quantizer",
    "is_quantized",
    "quantization_method",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
)


def input_device(model: Any) -> torch.device:
    """Where the token embeddings run. If they are offloaded, their weight is on "meta" between calls."""
    embeddings = model.get_input_embeddings()
    device = getattr(getattr(embeddings, "_hf_hook", None), "execution_device", None)
    return embeddings.weight.device if device is None else torch.device(device)


def show_backbone_placement(model: Any) -> None:
    """Gives a wrapper what `from_pretrained` noted on its backbone: the device map and any quantisation."""
    backbone = model.backbone
    for name in QUANTISATION_ATTRIBUTES:
        if hasattr(backbone, name):
            setattr(model, name, getattr(backbone, name))
    if hasattr(backbone.config, "quantization_config"):
        model.config.quantization_config = backbone.config.quantization_config
    if hasattr(backbone, "hf_device_map"):
        names = {module: name for name, module in model.named_modules()}
        devices = {f"{names[backbone]}.{name}".rstrip("."): device for name, device in backbone.hf_device_map.items()}
        device = input_device(model)
        devices[names[model.time_channel]] = device.type if device.index is None else device.index
        model.hf_device_map = devices


def has_full_precision(model: Any) -> bool:
    """Whether the backbone's weights are float32, and not quantised."""
    return model.dtype == torch.float32 and not getattr(model, "is_quantized", False)


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP2 has made this module a unit. Some builds of torch lack the package that has its class."""
    return hasattr(type(module), "reshard")


def plain_view(model: Any) -> Any:
    """A shallow copy with the model's own class. FSDP2 generates another, whose module would be saved as code."""
    view: Any = object.__new__(type(model).__bases__[-1] if is_sharded(model) else type(model))
    view.__dict__.update(model.__dict__)
    return view


def whole_tensor(tensor: Any) -> Tensor:
    """The tensor itself, or under FSDP2 all of its shards together."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assign_whole(weight: Any, value: Tensor) -> None:
    """Sets a weight to `value`, or under FSDP2 this process's shard of it to its part."""
    if hasattr(weight, "full_tensor"):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, weight.device_mesh, weight.placements)
    weight.copy_(value)
