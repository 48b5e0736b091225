"""Keeps the lexicon in TRL's loss, which runs the decoder and multiplies by the output head's weight itself."""

import functools
from types import MethodType
from typing import Any

from torch import nn

from .injection import inject


class _Widened:
    """One call's view of a model, whose last hidden states and output head carry the lexicon as extra columns."""

    def __init__(self, model: Any) -> None:
        self.model, self.head = model, nn.Module()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def base_model(self, *args: Any, **kwargs: Any) -> Any:
        decoder, head = self.model.base_model, self.model.get_output_embeddings()
        inputs, usage = inject(decoder, dict(zip(["input_ids"], args, strict=False)) | kwargs)
        output = decoder(**inputs)
        weight = head.weight.full_tensor() if hasattr(head.weight, "full_tensor") else head.weight  # under FSDP2
        assert usage is not None
        output["last_hidden_state"], vars(self.head)["weight"] = usage.widen(output[0], weight)
        vars(self.head)["bias"] = head.bias
        return output

    def get_output_embeddings(self) -> nn.Module:
        return self.head


def keep_lexicon(forward: Any) -> Any:
    """`forward` itself, unless it is the one that TRL puts on a model."""
    function = getattr(forward, "__func__", None)
    if function is None or "fused_lm_head" not in (getattr(function, "__kwdefaults__", None) or ()):
        return forward

    @functools.wraps(function)
    def widened(model: Any, *args: Any, **kwargs: Any) -> Any:
        return function(_Widened(model) if model.config.lexicon_size else model, *args, **kwargs)

    return MethodType(widened, forward.__self__)
