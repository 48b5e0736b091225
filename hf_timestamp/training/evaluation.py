"""A model's loss on a corpus, beside the controls that show what its dates are worth."""

import logging
from collections.abc import Iterator
from typing import Any

import datasets
import numpy as np

from ..data.timelines import TimelineDataset
from ..modeling import TimestampProcessor
from ..modeling.clock import UNKNOWN_TIME
from .scoring import score_contexts

logger = logging.getLogger(__name__)


def fit_context(model: Any, context_length: int | None, default: int = 512) -> int:
    """The context length to use, which is never more than the backbone has positions for."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**62
    if context_length is not None and context_length > limit > 0:
        raise ValueError(f"The context length is {context_length}, but this model has only {limit} positions.")
    return context_length or (min(default, limit) if limit > 0 else default)


def scored_sampling(sampling: str) -> str:
    """Scoring covers each token once, so it draws no random contexts."""
    return sampling if sampling == "single" else "consecutive"


def _controls(contexts: TimelineDataset, uses_time: bool, seed: int) -> Iterator[tuple[str, TimelineDataset]]:
    yield "loss", contexts
    if uses_time:
        yield "loss_shuffled_dates", contexts.shuffled(seed)
        yield "loss_time_unknown", contexts.with_times(np.full_like(contexts.times, UNKNOWN_TIME))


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
    if processor.sources and "source" not in corpus.column_names:
        logger.warning('The model has sources but the corpus has none, so every source counts as "unknown".')
    length = fit_context(model, context_length)
    contexts = TimelineDataset(corpus, processor, length, scored_sampling(sampling), dropout=0)
    results = {}
    for name, control in _controls(contexts, processor.uses_time, seed):
        scores = score_contexts(model, control, max_contexts, seed)
        results[name] = float(scores.loss.sum() / len(scores)) if len(scores) else float("nan")
    return results | {"tokens": len(scores)}
