"""Paper 000's unordered context window: each event is read alone, and the last one reads them all."""

from typing import Any

import torch
from torch import Tensor

SHARED, QUERY = 0, -1  # in `event_ids`: the token that opens a row, and the last event. The others count from 1.


def arrange(events: Tensor, starts: Tensor, real: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The positions (batch, length) of the last `length` tokens, and what each may attend to (batch, length, all).

    Every event starts at position 1, and the query starts after the longest of them.

    Args:
        events, starts, real: For all the tokens so far: the event, whether it opens an example, and whether it is text.
    """
    columns = torch.arange(events.shape[1], device=events.device)
    example, opens = starts.cumsum(-1), starts | (events != events.roll(1, -1))
    has_shared = events.gather(-1, (columns * starts).cummax(-1).values) == SHARED  # a lone event has none
    positions = columns - (columns * opens).cummax(-1).values + (has_shared & (events != SHARED))
    # The offset of each example outweighs any position, so the running maximum starts afresh in each.
    offset = example * (len(columns) + 1)
    longest = (offset + positions * (events > SHARED)).cummax(-1).values - offset
    positions = positions + longest * (events == QUERY)

    new = slice(-length, None)
    reads = (events[:, new, None] == events[:, None]) | (events[:, None] == SHARED) | (events[:, new, None] == QUERY)
    reads &= (example[:, new, None] == example[:, None]) & (columns[new, None] >= columns) & real[:, None]
    return positions[:, new], reads | (columns[new, None] == columns)


def check_reach(decoder: Any, cache: Any, length: int) -> None:
    """Refuses what would cut or pad the keys behind the mask's back."""
    if getattr(cache, "is_compileable", False):
        raise ValueError("An unordered model needs the default cache, not a static one.")
    kinds = getattr(decoder.config, "layer_types", None) or ["sliding_attention"]
    for kind, name in (("sliding_attention", "sliding_window"), ("chunked_attention", "attention_chunk_size")):
        if kind in kinds and length > (window := getattr(decoder.config, name, None) or length):
            raise ValueError(f"{length} tokens do not fit this backbone's window of {window}, so order would matter.")
