"""Scoring: a model's loss on each thing that it predicts, and on a corpus beside the controls for its dates."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import datasets
import numpy as np
import pandas as pd
import torch
from accelerate.utils import gather_object, send_to_device
from torch import Tensor
from tqdm.auto import tqdm

from ..conversion.trained_times import trained_spans, unseen_parts
from ..data.collator import TimestampCollator, collator_for
from ..data.contexts import Contexts
from ..data.store import has_sources
from ..modeling.call_defaults import without_range_note
from ..modeling.constants import IGNORE_INDEX, UNKNOWN_TIME
from ..modeling.hub import Scores
from ..modeling.processing_timestamp import Example, TimestampProcessor
from ..settings import LoadSettings, RunSettings
from .checkpoints import load_for_inference
from .loss import has_linear_head, head_scores
from .metrics import answer_metrics, mean_margin
from .output_folder import read_run
from .tasks import CLASSES, LABEL_COLUMNS, MASKED, TASKS, make_contexts

logger = logging.getLogger(__name__)

BATCH_TOKENS = 2048


def batches_by_length(chosen: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """The indices `chosen`, in batches of like `lengths`, so that a batch has little padding."""
    order = np.argsort(-lengths, kind="stable")
    batches, start = [], 0
    while start < len(order):
        size = max(BATCH_TOKENS // int(lengths[order[start]]), 1)
        batches.append(chosen[order[start : start + size]])
        start += size
    return batches


def _choices(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """The scores of some choices, each of one class or token (choices, options)."""
    log_p = logits.to(targets.device, torch.float32).log_softmax(-1)
    best_log_p, predicted = log_p.max(-1)
    scores = {"loss": -log_p.gather(1, targets[:, None])[:, 0], "confidence": best_log_p.exp()}
    return scores | {"outcome": predicted == targets, "truth": targets, "predicted": predicted}


def _predictions(model: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
    labels = batch.pop("labels")
    if model.config.task == CLASSES:
        return {"row": torch.arange(len(labels))} | _choices(model(**batch).logits, labels)
    if model.config.task == MASKED:
        row, column = (labels != IGNORE_INDEX).nonzero(as_tuple=True)
        return {"row": row} | _choices(model(**batch).logits[row, column], labels[row, column])
    if labels.ndim == 3:
        row, column, label = (labels != IGNORE_INDEX).nonzero(as_tuple=True)
        scores = model(**batch, earlier_labels=labels).logits[row, column, label].float()
        outcome = labels[row, column, label].float()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(scores, outcome, reduction="none")
        return {"row": row, "label": label, "loss": loss, "confidence": scores.sigmoid(), "outcome": outcome}
    row, column = (labels[:, 1:] != IGNORE_INDEX).nonzero(as_tuple=True)
    if has_linear_head(model):
        target_log_p, best_log_p = model(**batch, labels=labels, head_loss=head_scores).loss
    else:
        log_p = model(**batch).logits.to(labels.device, torch.float32).log_softmax(-1)
        target_log_p = log_p[row, column, labels[row, column + 1]]
        best_log_p = log_p.amax(-1)[row, column]
    return {"row": row, "loss": -target_log_p, "confidence": best_log_p.exp(), "outcome": target_log_p == best_log_p}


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


def unpacked_batch(model: Any, processor: TimestampProcessor, contexts: Any, indices: np.ndarray) -> dict[str, Any]:
    """Some contexts, a row for each, on the model's device. The same ones always get the same masks."""
    collate = collator_for(model.config.task, processor)
    if isinstance(collate, TimestampCollator):
        collate.pack = False
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(indices[0]))
        return send_to_device(collate([contexts[index] for index in indices]), model.device)


def _score_batches(
    model: Any, processor: TimestampProcessor, contexts: Any, batches: Iterable[np.ndarray], summed: bool
) -> list[pd.DataFrame]:
    parts = []
    with evaluating(model), without_range_note(model.time_channel):
        for indices in batches:
            batch = unpacked_batch(model, processor, contexts, indices)
            columns = {name: values.cpu().numpy() for name, values in _predictions(model, batch).items()}
            rows = columns.pop("row")
            if summed:
                losses, tokens = (np.bincount(rows, weights, len(indices)) for weights in (columns["loss"], None))
                parts.append(pd.DataFrame({"context": indices, "loss": losses, "tokens": tokens}))
            else:
                parts.append(pd.DataFrame({"context": indices[rows]} | columns).astype({"outcome": float}))
    return parts


def log_likelihoods(model: Any, processor: TimestampProcessor, examples: Sequence[Example]) -> np.ndarray:
    """The summed log-probability of each example's scored tokens, in nats."""
    batches = batches_by_length(np.arange(len(examples)), np.array([len(example["input_ids"]) for example in examples]))
    scores = pd.concat(_score_batches(model, processor, examples, batches, summed=True))
    return -np.bincount(scores.context, scores.loss, len(examples))


def score_contexts(
    model: Any, contexts: Contexts, max_contexts: int | None, seed: int, summed: bool = False
) -> pd.DataFrame:
    """`score_chosen` for a seeded sample of up to `max_contexts` contexts."""
    if max_contexts is not None and max_contexts < 1:
        raise ValueError(f"The number of contexts to score is {max_contexts}; it must be at least 1.")
    return score_chosen(model, contexts, np.random.default_rng(seed).permutation(len(contexts))[:max_contexts], summed)


def score_alone(model: Any, contexts: Contexts, scores: pd.DataFrame) -> pd.DataFrame:
    """Scores again the texts behind these `scores`, each alone. A row's `context` is still that of its timeline."""
    pieces = np.concatenate([np.arange(*contexts.starts[index : index + 2]) for index in scores.context.unique()])
    if len(pieces) == scores.context.nunique():
        return scores
    alone = score_chosen(model, contexts.alone(), pieces)
    return alone.assign(context=np.searchsorted(contexts.starts, alone.context, side="right") - 1)


def score_chosen(model: Any, contexts: Contexts, chosen: np.ndarray, summed: bool = False) -> pd.DataFrame:
    """Scores the contexts with these indices. Each process takes a share, and all get the whole result.

    Returns:
        For each token, or each label of each event: its `context`, `loss`, `confidence` and `outcome`, and for a label
        its number. A token's confidence is the probability of the likeliest token, and its outcome whether that came.
        A class and a masked token also have the numbers of the `truth` and of what was `predicted`. If the scores
        are `summed`, each `context` has one row, with its total `loss` and its number of `tokens`.
    """
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    rank, processes = (torch.distributed.get_rank(), torch.distributed.get_world_size()) if distributed else (0, 1)
    batches = batches_by_length(chosen, contexts.lengths[chosen])
    own = batches[rank::processes]
    # A sharded model runs only in step with the other processes, so one that is short of a batch runs a spare.
    spare = batches[-1:] if len(own) < len(batches[::processes]) else []
    progress = tqdm(own + spare, desc="Scoring", leave=False, disable=True if rank else None)
    parts = _score_batches(model, contexts.processor, contexts, progress, summed)[: len(own)]
    scores = pd.concat(gather_object(parts) if distributed else parts).sort_values("context", kind="stable")
    return scores.astype({"loss": float}).reset_index(drop=True)


def scored_sampling(sampling: str) -> str:
    """Scoring covers each token once, so it draws no random contexts."""
    return sampling if sampling == "single" else "consecutive"


def _controls(contexts: Contexts, uses_time: bool, seed: int) -> Iterator[tuple[str, Contexts]]:
    yield "loss", contexts
    if uses_time:
        yield "loss_shuffled_dates", contexts.shuffled(seed)
        yield "loss_time_unknown", contexts.with_times(np.full_like(contexts.times, UNKNOWN_TIME))


def evaluate(
    model: Any,
    processor: TimestampProcessor,
    corpus: datasets.Dataset,
    context_length: int | None = None,
    sampling: str = RunSettings.sampling,
    max_contexts: int | None = None,
    seed: int = 0,
) -> dict[str, float]:
    """The loss in nats per token with the true dates, with shuffled dates and with no dates, on the same tokens.

    Args:
        model: A converted model: a causal or masked LM, a classifier, or one for event labels.
        processor: Its processor.
        corpus: From `load_corpus`, or one of its splits.
        context_length: The most tokens in a context. By default 512, or the backbone's limit if that is lower.
        sampling: "single" scores each event alone; any other value scores consecutive events.
        max_contexts: Scores a seeded sample of this many contexts, if the corpus has more.
        seed: Of that sample, and of the shuffle.

    Returns:
        `loss` and `tokens`; for a model that uses time, also `loss_shuffled_dates` and `loss_time_unknown`, and the
        `shuffled_dates_margin`: half the 95% interval of the gap between true and shuffled dates, if several contexts
        were scored. Labels have `events` in place of `tokens`, and `accuracy`, `macro_f1`, `calibration_error` and,
        with time, `accuracy_shuffled_dates`.
    """
    if processor.sources and not has_sources(corpus):
        logger.warning('The model has sources but the corpus has none, so every source counts as "unknown".')
    contexts = make_contexts(model, processor, corpus, context_length, scored_sampling(sampling), dropout=0)
    has_labels = model.config.task in LABEL_COLUMNS
    results, answers, by_context = {}, {}, {}
    for name, control in _controls(contexts, processor.uses_time, seed):
        scores = score_contexts(model, control, max_contexts, seed, summed=not has_labels)
        count = len(scores) if has_labels else int(scores.tokens.sum())
        results[name] = float(scores.loss.sum() / count) if count else float("nan")
        by_context[name] = scores.groupby("context").loss.sum()
        if has_labels and count:
            answers[name] = answer_metrics(scores)
    if processor.uses_time and count and len(by_context["loss"]) > 1:
        gaps = by_context["loss_shuffled_dates"] - by_context["loss"]
        results["shuffled_dates_margin"] = mean_margin(gaps.to_numpy()) * len(gaps) / count
    if not answers:
        return results | {"tokens": count}
    results |= answers["loss"]
    if processor.uses_time:
        results["accuracy_shuffled_dates"] = answers["loss_shuffled_dates"]["accuracy"]
    return results | {"events": contexts.num_events(scores.context.unique())}


def score_checkpoint(
    name: str,
    corpus: datasets.Dataset,
    loading: LoadSettings,
    *,
    whole: bool,
    context_length: int | None,
    max_contexts: int | None,
    seed: int,
) -> Scores:
    """Scores the events that a checkpoint cannot have seen. With `whole`, or if there are none, "all" of them."""
    model, processor = load_for_inference(name, loading, TASKS)
    parts = {"all": corpus}
    if not whole and trained_spans(model):
        unseen = unseen_parts(model, corpus)
        left_out = len(corpus) - sum(map(len, unseen.values()))
        if not unseen:
            logger.warning("Every event is from a time that the model was trained on, so this is no unseen score.")
        elif left_out:
            logger.info(f"Left out {left_out:,} events from times that the model was trained on. --all scores them.")
        parts = unseen or parts
    run = read_run(name) or {}
    length = context_length or run.get("context_length")
    sampling = run.get("sampling", RunSettings.sampling)
    return {
        split: evaluate(model, processor, part, length, sampling, max_contexts, seed) for split, part in parts.items()
    }
