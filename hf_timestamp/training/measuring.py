"""The sizes and units of the two places where the time channel adds to a backbone's hidden states."""

from typing import Any

import torch
from torch import Tensor

from ..modeling.attaching import find_decoder
from ..modeling.injection import OUTPUT_KEYWORD

# A shift of the input passes through every layer, so its gradient is noisier and it moves more slowly.
INPUT_GAIN, OUTPUT_GAIN = 0.3, 2.0


def sample_ids(backbone: Any, count: int) -> Tensor:
    """Ordinary token ids (1, count), away from the special ones at either end of the vocabulary."""
    size = backbone.config.get_text_config().vocab_size
    ids = torch.randint(size // 8, size // 2, (1, count), generator=torch.Generator().manual_seed(0))
    return ids.to(backbone.device)


@torch.no_grad()
def measure_input(backbone: Any, encoding_dim: int) -> tuple[int, float]:
    """The width of the token embeddings, and a unit in proportion to their size."""
    embedded = backbone.get_input_embeddings()(sample_ids(backbone, 512)).float()
    return embedded.shape[-1], INPUT_GAIN * embedded.square().mean().sqrt().item() / encoding_dim**0.5


@torch.no_grad()
def has_plain_head(backbone: Any) -> bool:
    """Whether the logits are the output head's own. The states are magnified, so that a soft cap shows."""
    head, seen = backbone.get_output_embeddings(), []

    def magnify(decoder: Any, args: tuple, output: Any) -> None:
        seen.append(output[0].mul_(100).clone())

    with find_decoder(backbone).register_forward_hook(magnify):
        logits = backbone(input_ids=sample_ids(backbone, 2)).logits
    if type(head) is not torch.nn.Linear or len(seen) != 1 or seen[0].shape != (1, 2, head.in_features):
        return False
    return torch.equal(head(seen[0].to(backbone.dtype)).float().cpu(), logits.float().cpu())


@torch.no_grad()
def measure_output(backbone: Any, encoding_dim: int) -> tuple[int, float]:
    """The width of the last hidden states, or 0 if no keyword reaches them, and a unit set by the output head."""
    widths = []

    def note(decoder: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        if OUTPUT_KEYWORD in kwargs and "last_hidden_state" in output:
            widths.append(output[0].shape[-1])

    ids, head = sample_ids(backbone, 2), backbone.get_output_embeddings()
    with find_decoder(backbone).register_forward_hook(note, with_kwargs=True):
        try:
            backbone(input_ids=ids, **{OUTPUT_KEYWORD: ids})
        except (TypeError, ValueError):
            return 0, 1.0
    if not widths or not isinstance(head, torch.nn.Linear):
        return 0, 1.0
    directions = torch.randn(16, head.in_features, generator=torch.Generator().manual_seed(0))
    spread = head(directions.to(backbone.device, backbone.dtype)).float().std(dim=-1).mean().item()
    return widths[0], OUTPUT_GAIN / spread / encoding_dim**0.5
