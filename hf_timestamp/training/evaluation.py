"""A model's loss on a corpus, beside the controls that show what its dates are worth."""

import logging
from collections.abc import Iterator
from typing import Any

import datasets
import numpy as np
import torch
from accelerate.utils import gather_object, send_to_device
from tqdm.auto import tqdm

from ..data.collator import TimestampCollator
from ..data.timelines import TimelineDataset
from ..modeling import TimestampProcessor
from ..modeling.clock import UNKNOWN_TIME

logger = logging.getLogger(__name__)

BATCH_TOKENS = 1024


def fit_context(model: Any, context_length: int | None) -> int:
    """The context length to use: 512 by default, and never more than the backbone has positions for."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**62
    if context_length is not None and context_length > limit > 0:
        raise ValueError(f"The context length is {context_length}, but this model has only {limit} positions.")
    return context_length or (min(512, limit) if limit > 0 else 512)


def _controls(contexts: TimelineDataset, uses_time: bool, seed: int) -> Iterator[tuple[str, TimelineDataset]]:
    yield "loss", contexts
    if uses_time:
        yield "loss_shuffled_dates", contexts.with_times(np.random.default_rng(seed).permutation(contexts.times))
        yield "loss_time_unknown", contexts.with_times(np.full_like(contexts.times, UNKNOWN_TIME))


@torch.no_grad()
def evaluate(
    model: Any,
    processor: TimestampProcessor,
    corpus: datasets.Dataset,
    context_length: int | None = None,
    sampling: str = "consecutive",
    max_contexts: int | None = None,
    seed: int = 0,
) -> dict[str, float]:
    """The loss in nats per token with the true dates, with shuffled dates and with no dates, on the same tokens.

    Args:
        sampling: "single" scores each event alone; any other value scores consecutive events.
        max_contexts: Scores a seeded sample of this many contexts, if the corpus has more.

    Returns:
        `loss` and `tokens`; for a model that uses time, also `loss_shuffled_dates` and `loss_time_unknown`.
    """
    if max_contexts is not None and max_contexts < 1:
        raise ValueError(f"max_contexts is {max_contexts}; it must be at least 1.")
    if processor.sources and "source" not in corpus.column_names:
        logger.warning('The model has sources but the corpus has none, so every source counts as "unknown".')
    length = fit_context(model, context_length)
    contexts = TimelineDataset(
        corpus, processor, length, sampling if sampling == "single" else "consecutive", dropout=0
    )
    chosen = np.random.default_rng(seed).permutation(len(contexts))[:max_contexts]
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank, processes = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if distributed else (0, 1)
    size = max(BATCH_TOKENS * len(contexts) // int(contexts.pieces.cost[-1]), 1)
    batches = [chosen[start : start + size] for start in range(0, len(chosen), size)][rank::processes]

    collate, training, results = TimestampCollator(processor), model.training, {}
    model.eval()
    for name, control in _controls(contexts, processor.uses_time, seed):
        totals = np.zeros(2)
        for indices in tqdm(batches, desc=name, leave=False, disable=True if rank else None):
            batch = send_to_device(collate([control[index] for index in indices]), model.device)
            if tokens := int((batch["labels"] != -100).sum()):
                totals += model(**batch).loss.item() * tokens, tokens
        loss, count = np.sum(gather_object([totals]), axis=0) if distributed else totals
        results[name] = float(loss / count) if count else float("nan")
    model.train(training)
    return results | {"tokens": int(count)}
