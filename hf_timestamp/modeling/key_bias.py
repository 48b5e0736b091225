"""SDPA with a bias on each key, carried in extra columns, so that no length × length tensor is built."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

ATTENTION, BIAS_KEYWORD = "timed_sdpa", "time_key_bias"
EXTRA_COLUMNS = 8  # fused kernels want a multiple of 8
QUERY_SIDE = 256.0  # keeps the keys' side within the range of float16


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    """softmax(q·kᵀ·scale + bias)·v. The bias is cut into three pieces, which together are exact even in bfloat16."""
    if BIAS_KEYWORD not in kwargs:
        raise ValueError(f"No `timestamps` reached this {type(module).__name__}, so time would have no effect.")
    if kwargs[BIAS_KEYWORD].requires_grad and not torch.is_grad_enabled():
        raise ValueError("Reentrant checkpointing cannot train a generator's rates. Pass use_reentrant=False.")
    scale = kwargs.pop("scaling", None) or query.shape[-1] ** -0.5
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype
    # A sliding cache holds the last keys, and a static one has room after them.
    rest = kwargs.pop(BIAS_KEYWORD)[..., -key.shape[2] :] / (scale * QUERY_SIDE)
    rest, pieces = nn.functional.pad(rest, (0, key.shape[2] - rest.shape[-1])), []
    for _ in range(3):
        pieces.append(rest.to(dtype))
        rest = (rest - pieces[-1]).detach()
    width = query.shape[-1] + EXTRA_COLUMNS
    extra = nn.functional.pad(torch.stack(pieces, dim=-1).to(key), (0, EXTRA_COLUMNS - len(pieces)))
    query, key = nn.functional.pad(query, (0, EXTRA_COLUMNS), value=QUERY_SIDE), torch.cat([key, extra], dim=-1)
    wide = nn.functional.pad(value, (0, max(width - value.shape[-1], 0)))
    output, _ = sdpa_attention_forward(module, query, key, wide, attention_mask, scaling=scale, **kwargs)
    return output[..., : value.shape[-1]], None


def use_key_bias(decoder: Any) -> None:
    if decoder.config._attn_implementation not in ("sdpa", ATTENTION):
        raise ValueError(
            f'This generator needs attn_implementation="sdpa", not "{decoder.config._attn_implementation}". The '
            'generator "rotation" works with any.'
        )
    decoder.config._attn_implementation = ATTENTION


AttentionInterface.register(ATTENTION, attend)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)  # or padding would be ignored
