"""Turns the backbone's own RoPE by an extra angle, whatever its layout, scaling and layer types."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# The turned (cos, sin) of each layer type travel from the decoder to its layers under this keyword.
KEYWORD = "timed_position_embeddings"

LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "halves": lambda angles: torch.cat([angles, angles], dim=-1),
    "interleaved": lambda angles: angles.repeat_interleave(2, dim=-1),
    "single": lambda angles: angles,
}

Rope = Tensor | tuple[Tensor, Tensor]  # complex, or (cos, sin)


def layer_types(decoder: Any) -> list[str | None]:
    """The kinds of layer that have their own RoPE: [None] if all share one, and [] if there is none."""
    rotary = getattr(decoder, "rotary_emb", None)
    if hasattr(rotary, "inv_freq"):
        return [None]
    kinds = dict.fromkeys(getattr(decoder.config, "layer_types", None) or ())
    return [kind for kind in kinds if hasattr(rotary, f"{kind}_inv_freq")]


def own_rope(decoder: Any, layer_type: str | None, positions: Tensor) -> tuple[Rope, Tensor]:
    """The backbone's RoPE at `positions` in float32, and its frequencies θ."""
    rotary, like = decoder.rotary_emb, positions.new_zeros(1, dtype=torch.float32)
    rope = rotary(like, positions) if layer_type is None else rotary(like, positions, layer_type)
    # Dynamic RoPE types update θ during the call, so it is read afterwards.
    theta = getattr(rotary, "inv_freq" if layer_type is None else f"{layer_type}_inv_freq")
    return rope, theta.to(like)


def probe_rope(decoder: Any) -> tuple[int, str | None]:
    """The number of angles and their layout, read from the RoPE at position 1; (0, None) if it cannot be read."""
    pairs, fitting = 0, list(LAYOUTS)
    for layer_type in layer_types(decoder):
        rope, theta = own_rope(decoder, layer_type, torch.ones(1, 1, dtype=torch.int64, device=decoder.device))
        angles = (rope.angle() if isinstance(rope, Tensor) else torch.atan2(rope[1], rope[0])).flatten()
        expected = {name: LAYOUTS[name](theta) for name in fitting}
        fitting = [n for n, e in expected.items() if e.shape == angles.shape and torch.allclose(e, angles, atol=1e-4)]
        pairs = max(pairs, len(theta))
    return (pairs, fitting[0]) if pairs and fitting else (0, None)


def turn(rope: Rope, offset: Tensor, layout: str) -> Rope:
    """The RoPE of (its own angle + offset), by the angle-sum rule, which keeps any attention scaling."""
    cos, sin = LAYOUTS[layout](offset.cos()), LAYOUTS[layout](offset.sin())
    if isinstance(rope, Tensor):
        return rope * torch.complex(cos, sin)
    return rope[0] * cos - rope[1] * sin, rope[1] * cos + rope[0] * sin


def _is_reentrant(layer: Any) -> bool:
    """A hook runs inside its layer's checkpoint, or outside it, by the release of transformers."""
    if layer.training and getattr(layer, "gradient_checkpointing", False):
        return getattr(layer._gradient_checkpointing_func, "keywords", {}).get("use_reentrant") is not False
    return not torch.is_grad_enabled()


class SwapRope:
    """A layer's pre-hook that replaces `position_embeddings`. It holds no state from call to call."""

    def __init__(self, layer_type: str | None, position: int) -> None:
        self.layer_type, self.position = layer_type, position

    def __call__(self, layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if KEYWORD not in kwargs:
            raise ValueError(f"No `timestamps` reached this {type(layer).__name__}, so time would have no effect.")
        kwargs = dict(kwargs)
        timed = kwargs.pop(KEYWORD).get(self.layer_type)
        by_position = self.position < len(args)
        own = args[self.position] if by_position else kwargs.get("position_embeddings")
        if own is None or timed is None:  # a layer without RoPE
            return args, kwargs
        ours, theirs = (timed, own) if isinstance(own, Tensor) else (timed[0], own[0])
        if ours.requires_grad and _is_reentrant(layer):
            raise ValueError("Reentrant checkpointing cannot train learned angles. Pass use_reentrant=False.")
        if ours.dtype != theirs.dtype or ours.device != theirs.device:
            timed = timed.to(own) if isinstance(own, Tensor) else (timed[0].to(theirs), timed[1].to(theirs))
        if by_position:
            return (*args[: self.position], timed, *args[self.position + 1 :]), kwargs
        kwargs["position_embeddings"] = timed
        return args, kwargs


def hook_layers(decoder: Any) -> None:
    """Makes each of the decoder's layers take the turned RoPE."""
    shared = layer_types(decoder) == [None]
    for layers in decoder.children():
        for index, layer in enumerate(layers if isinstance(layers, nn.ModuleList) else ()):
            names = list(inspect.signature(layer.forward).parameters)
            if "position_embeddings" in names:
                layer_type = None if shared else decoder.config.layer_types[index]
                hook = SwapRope(layer_type, names.index("position_embeddings"))
                layer.register_forward_pre_hook(hook, with_kwargs=True)
