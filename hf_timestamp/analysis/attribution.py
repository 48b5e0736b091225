"""The receipt: which sources of a timeline a model relies on when it reads a query."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..data.store import corpus_times, encode_column, has_chats
from ..data.time_arguments import as_dates, read_time, read_times
from ..modeling.constants import UNKNOWN_SOURCE, UNKNOWN_TIME
from ..modeling.processing_timestamp import Example, Timeline, TimestampProcessor
from ..modeling.time_parsing import format_time
from ..settings import CONTEXT_LENGTH
from ..training.evaluation import evaluating, log_likelihoods
from ..training.tasks import fit_context_length
from .passages import continuation, with_labels_on_last
from .texts import require_text

logger = logging.getLogger(__name__)

_SOFTMAXES = (nn.functional.softmax, torch.softmax, Tensor.softmax)
ROTATIONS = 6


def _sdpa_rows(
    rows: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The weights (batch, heads, rows, keys) that `scaled_dot_product_attention` uses for those queries."""
    key = key.float().repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    logits = query[:, :, rows].float() @ key.mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        logits.masked_fill_(torch.arange(key.shape[2], device=key.device) > rows[:, None], -torch.inf)
    if attn_mask is not None:
        mask = attn_mask.expand(*attn_mask.shape[:-2], query.shape[2], -1)[..., rows, :]
        logits = logits.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else logits + mask
    return logits.softmax(-1)


class _AttentionRecorder(TorchFunctionMode):
    """While it is entered, records the attention that the tokens at `rows` pay, in one unpadded row of `length` tokens.

    It watches this thread's calls to torch, so the model is not touched and its attention kernel stays the same. No
    layer's full attention matrix is kept.
    """

    def __init__(self, rows: Tensor, length: int) -> None:
        super().__init__()
        self.rows = rows
        self.length = length
        self.layers: list[Tensor] = []

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is nn.functional.scaled_dot_product_attention and result.shape[-2] == self.length:
            self._add(_sdpa_rows(self.rows.to(result.device), *args, **kwargs or {}))
        elif func in _SOFTMAXES and self._is_attention(result):
            self._add(result[..., self.rows.to(result.device), : self.length])
        return result

    def _is_attention(self, weights: Tensor) -> bool:
        """Whether a softmax is eager causal attention, not a router's. A learned sink is one more key."""
        square = weights.shape[-2:] in ((self.length, self.length), (self.length, self.length + 1))
        return square and not weights[..., 0, 1 : self.length].any()

    def _add(self, weights: Tensor) -> None:
        self.layers.append(weights.float().flatten(0, -2).mean(0).cpu())

    def mean(self) -> Tensor:
        """The weight on each token (length,), averaged over layers, heads and rows."""
        if not self.layers:
            raise ValueError(
                'No attention could be read from this model. If it has any, load it with attn_implementation="sdpa".'
            )
        return torch.stack(self.layers).mean(0)


@dataclass
class Receipt:
    """What a query took from each source.

    Attributes:
        sources: For each source, its `events` and `tokens`; its share of the `attention` that goes to the timeline; the
            share that its events' places draw by `chance`, whoever writes there; and `left_out`, the change in the
            log-likelihood without its events, which is below zero if they helped.
        by_date: The shares of attention, with a row for each other date of the query.
        log_likelihood: That of the answer, or of the query if there is no answer, in nats.
    """

    sources: pd.DataFrame
    by_date: pd.DataFrame
    log_likelihood: float


def _latest_events(timeline: datasets.Dataset, processor: TimestampProcessor, time: int, room: int) -> pd.DataFrame:
    """The `tokens`, `time` and `source` of the latest events up to `time` that fit in `room` tokens, oldest first."""
    times = corpus_times(timeline)
    if has_chats(timeline):
        raise ValueError(
            "A receipt needs one source for each event, and a chat has several. Give a row for each message."
        )
    if "source" not in timeline.column_names:
        raise ValueError("A receipt needs each event's source. Name its column with --source-column (source=).")
    names, index = encode_column(timeline, "source")
    order = np.argsort(times, kind="stable")
    rows = order[times[order] <= time][::-1]
    if not len(rows):
        raise ValueError(f"The query is dated {format_time(time)}, and every event is later than that.")
    opening = 1 + processor.date_room  # the most tokens before an event's own
    tokens, used = [], 0
    for row in rows:
        ids = processor.tokenize([timeline[int(row)]["text"] or ""])[0]
        used += opening + len(ids)
        if used > room:
            break
        tokens.append(ids)
    if not tokens:
        if room <= opening:
            raise ValueError("The query leaves no room in the context for any event. Shorten it, or raise the length.")
        logger.warning(f"The latest event has {len(ids):,} tokens, and only its last {room - opening:,} fit.")
        tokens = [ids[opening - room :]]
    if len(tokens) < len(times):
        later, older = len(times) - len(rows), len(rows) - len(tokens)
        logger.warning(
            f"Reading {len(tokens):,} events, without {later:,} after the query and {older:,} too old to fit."
        )
    rows = rows[: len(tokens)]
    sources = np.array([*names, "(no source)"], dtype=object)[index[rows]]
    return pd.DataFrame({"tokens": tokens, "time": times[rows], "source": sources})[::-1]


def source_receipt(
    model: Any,
    processor: TimestampProcessor,
    timeline: datasets.Dataset,
    query: str,
    time: Any,
    answer: str | None = None,
    *,
    other_times: Sequence[Any] = (),
    context_length: int | None = None,
    **time_format: Any,
) -> Receipt:
    """Each source's share of the attention, beside what leaving it out does.

    Args:
        model: A trained causal model.
        processor: Its processor.
        timeline: A corpus with sources. The latest events up to `time` that fit the context are read.
        query, time: The last event, which has the "unknown" source.
        answer: Text that follows the query. If it is given, it alone is scored.
        other_times: Dates to move the query to, over the same events.
        context_length: By default that of training, or 512 if the checkpoint does not say, and at least twice the
            tokens of the query and the answer.
        time_format: The fields of `TimeFormat`. By default, times are read as the training file's were.
    """
    query_time = read_time(time, "The query's time", time_format, processor.time_defaults)
    other_times_us = []
    if len(other_times):
        other_times_us = read_times(
            other_times, "The query's other times", time_format, processor.time_defaults
        ).tolist()
    unscored: list[int] = []
    (scored,) = processor.tokenize([require_text(query, "query")])
    if answer is not None:
        unscored, scored = continuation(processor, query, require_text(answer, "answer"))
    query_tokens = unscored + scored
    usual_length = max(model.config.trained_context_length or CONTEXT_LENGTH, 2 * len(query_tokens))
    context_length = fit_context_length(model, context_length, default=usual_length)
    room = context_length - len(processor.prefix_ids) - 1 - processor.date_room - len(query_tokens)
    events = _latest_events(timeline, processor, query_time, room)

    def attention_shares(time_us: int) -> pd.Series:
        return _shares(events, _token_attention(model, processor, events, query_tokens, time_us, len(scored)))

    sizes = events.assign(size=events.tokens.map(len))
    table = sizes.groupby("source").agg(events=("size", "count"), tokens=("size", "sum"))
    examples = []
    for kept in (events, *(events[events.source != name] for name in table.index)):
        example = _join_with_query(processor, kept, query_tokens, query_time).example
        examples.append(with_labels_on_last(example, len(scored)))
    with_all, *without_each = log_likelihoods(model, processor, examples)
    # The latest events draw attention by their place alone. So the texts take turns in the places, with their sources.
    turns = np.unique(np.arange(ROTATIONS) * len(events) // ROTATIONS)
    by_turn = [
        _token_attention(model, processor, _rotated(events, turn), query_tokens, query_time, len(scored))
        for turn in turns
    ]
    table = table.assign(
        attention=_shares(events, by_turn[0]),
        chance=_shares(events, np.mean([weights / weights.sum() for weights in by_turn], axis=0)),
        left_out=np.array(without_each) - with_all,
    )
    table = table.sort_values("attention", ascending=False, kind="stable")
    by_date = pd.DataFrame(map(attention_shares, other_times_us), index=as_dates(other_times_us), columns=table.index)
    return Receipt(sources=table, by_date=by_date, log_likelihood=float(with_all))


def _rotated(events: pd.DataFrame, turn: int) -> pd.DataFrame:
    """The same times, with the texts and their sources moved on by `turn` places."""
    return events.iloc[np.roll(np.arange(len(events)), turn)].assign(time=events.time.to_numpy())


def _shares(events: pd.DataFrame, token_weights: np.ndarray) -> pd.Series:
    """Each source's share of the weights on the events' tokens."""
    sources = events.source.repeat(events.tokens.map(len))
    by_source = pd.Series(token_weights, sources).groupby("source").sum().reindex(events.source.unique(), fill_value=0)
    return by_source / by_source.sum()


def _token_attention(
    model: Any,
    processor: TimestampProcessor,
    events: pd.DataFrame,
    query_tokens: list[int],
    query_time: int,
    num_scored: int,
) -> np.ndarray:
    """The attention on each of the events' own tokens, in order. What a separator draws is only parked there."""
    example, spans, _ = _join_with_query(processor, events, query_tokens, query_time)
    weights = _attention_paid(model, example, num_scored)
    weights[0] = 0  # so is what the first token draws
    return np.concatenate([weights[start:end] for start, end in spans[:-1]])


def _join_with_query(
    processor: TimestampProcessor, events: pd.DataFrame, query_tokens: list[int], query_time: int
) -> Timeline:
    """`processor.join` of the events and then the query, whose source is "unknown"."""
    tokens = [*events.tokens, query_tokens]
    times = np.append(events.time, query_time).astype(np.int64)
    source_ids = np.append(processor.source_ids(list(events.source)), UNKNOWN_SOURCE)
    if events.empty and not processor.prefix_ids:  # an empty event then opens the query with a separator
        tokens = [[], *tokens]
        times = np.append(UNKNOWN_TIME, times)
        source_ids = np.append(UNKNOWN_SOURCE, source_ids)
    return processor.join(tokens, times, source_ids)


def _attention_paid(model: Any, example: Example, num_scored: int) -> np.ndarray:
    """The attention on each token (length,) from those that predict the last `num_scored`."""
    inputs = {name: torch.from_numpy(values)[None].to(model.device) for name, values in example.items()}
    length = len(example["input_ids"])
    predicting = torch.arange(length - num_scored, length) - 1
    with evaluating(model), _AttentionRecorder(predicting, length) as recorder:
        model.get_decoder()(**inputs, use_cache=False)
    return recorder.mean().double().numpy()
