"""Runs a model over contexts, and keeps one row for each thing that it predicted."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from tqdm.auto import tqdm

from ..data.collator import TimestampCollator
from ..data.timelines import TimelineDataset
from ..modeling.processing_timestamp import Example, TimestampProcessor
from .loss import has_linear_head, head_scores

BATCH_TOKENS = 2048


def like_lengths(chosen: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Contexts of like length together, so that a batch has little padding."""
    order, batches, start = np.argsort(-lengths, kind="stable"), [], 0
    while start < len(order):
        size = max(BATCH_TOKENS // int(lengths[order[start]]), 1)
        batches.append(chosen[order[start : (start := start + size)]])
    return batches


def _predictions(model: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
    labels = batch.pop("labels")
    if labels.ndim == 3:
        row, column, label = (labels != -100).nonzero(as_tuple=True)
        scores, outcome = model(**batch).logits[row, column, label].float(), labels[row, column, label].float()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(scores, outcome, reduction="none")
        return {"row": row, "label": label, "loss": loss, "confidence": scores.sigmoid(), "outcome": outcome}
    row, column = (labels[:, 1:] != -100).nonzero(as_tuple=True)
    if has_linear_head(model):
        came, best = model(**batch, labels=labels, head_loss=head_scores).loss
    else:
        log_p = model(**batch).logits.float().log_softmax(-1)
        came, best = log_p[row, column, labels[row, column + 1]], log_p.amax(-1)[row, column]
    return {"row": row, "loss": -came, "confidence": best.exp(), "outcome": came == best}


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """No dropout and no gradients. The model is left as it was."""
    training = model.training
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(training)


def _score(model: Any, processor: TimestampProcessor, contexts: Any, batches: Iterable[np.ndarray]) -> list[Any]:
    collate, parts = TimestampCollator(processor, pack=False), []
    with evaluating(model):
        for indices in batches:
            batch = send_to_device(collate([contexts[index] for index in indices]), model.device)
            part = {name: values.cpu().numpy() for name, values in _predictions(model, batch).items()}
            parts.append(pd.DataFrame({"context": indices[part.pop("row")]} | part))
    return parts


def log_likelihoods(model: Any, processor: TimestampProcessor, examples: Sequence[Example]) -> np.ndarray:
    """The summed log-probability of each example's scored tokens, in nats."""
    batches = like_lengths(np.arange(len(examples)), np.array([len(example["input_ids"]) for example in examples]))
    scores = pd.concat(_score(model, processor, examples, batches))
    return -np.bincount(scores.context, scores.loss, len(examples))


def score_contexts(model: Any, contexts: TimelineDataset, max_contexts: int | None, seed: int) -> pd.DataFrame:
    """Scores a seeded sample of contexts. Each process takes a share, and all get the whole result.

    Returns:
        For each token, or each label of each event: its `context`, `loss`, `confidence` and `outcome`, and for a label
        its number. A token's confidence is the probability of the likeliest token, and its outcome whether that came.
    """
    if max_contexts is not None and max_contexts < 1:
        raise ValueError(f"The number of contexts to score is {max_contexts}; it must be at least 1.")
    chosen = np.random.default_rng(seed).permutation(len(contexts))[:max_contexts]
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank, processes = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if distributed else (0, 1)
    batches = like_lengths(chosen, np.diff(contexts.pieces.cost[contexts.starts])[chosen])
    own = tqdm(batches[rank::processes], desc="Scoring", leave=False, disable=True if rank else None)
    parts = _score(model, contexts.processor, contexts, own)
    scores = pd.concat(gather_object(parts) if distributed else parts).sort_values("context", kind="stable")
    return scores.astype({"loss": float, "outcome": float}).reset_index(drop=True)
