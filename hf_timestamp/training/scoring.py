"""Runs a model over contexts, and keeps one row for each thing that it predicted."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from tqdm.auto import tqdm

from ..data.collator import TimestampCollator
from ..data.timelines import TimelineDataset

BATCH_TOKENS = 1024


def _batches(chosen: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """Contexts of like length together, so that a batch has little padding."""
    order, batches, start = np.argsort(-lengths, kind="stable"), [], 0
    while start < len(order):
        size = max(BATCH_TOKENS // int(lengths[order[start]]), 1)
        batches.append(chosen[order[start : (start := start + size)]])
    return batches


def _predictions(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    if labels.ndim == 3:
        row, column, label = (labels != -100).nonzero(as_tuple=True)
        scores, outcome = logits[row, column, label].float(), labels[row, column, label].float()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(scores, outcome, reduction="none")
        return {"row": row, "label": label, "loss": loss, "confidence": scores.sigmoid(), "outcome": outcome}
    row, column = (labels[:, 1:] != -100).nonzero(as_tuple=True)
    target, log_p = labels[row, column + 1], logits.float().log_softmax(-1)
    best, choice = (part[row, column] for part in log_p.max(-1))
    return {"row": row, "loss": -log_p[row, column, target], "confidence": best.exp(), "outcome": choice == target}


@torch.no_grad()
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
    batches = _batches(chosen, np.diff(contexts.pieces.cost[contexts.starts])[chosen])
    collate, training, parts = TimestampCollator(contexts.processor, pack=False), model.training, []
    model.eval()
    for indices in tqdm(batches[rank::processes], desc="Scoring", leave=False, disable=True if rank else None):
        batch = send_to_device(collate([contexts[index] for index in indices]), model.device)
        labels = batch.pop("labels")
        part = {name: values.cpu().numpy() for name, values in _predictions(model(**batch).logits, labels).items()}
        parts.append(pd.DataFrame({"context": indices[part.pop("row")]} | part))
    model.train(training)
    scores = pd.concat(gather_object(parts) if distributed else parts).sort_values("context", kind="stable")
    return scores.astype({"loss": float, "outcome": float}).reset_index(drop=True)
