"""The receipt: which sources of a timeline a model relies on when it reads a query."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
import pandas as pd
import torch

from ..data.store import corpus_labels, corpus_times
from ..modeling.clock import UNKNOWN_TIME
from ..modeling.instants import format_time
from ..modeling.processing_timestamp import Example, TimestampProcessor
from ..modeling.sources import UNKNOWN_SOURCE
from ..series.table import read_times
from ..training.evaluation import fit_context
from ..training.scoring import evaluating, log_likelihoods
from .attention import AttentionTap
from .passages import continuation, dates, require_text, score_last

logger = logging.getLogger(__name__)

MAX_CONTEXT = 2048


@dataclass
class Receipt:
    """What a query took from each source.

    Attributes:
        sources: For each source, its `events` and `tokens`; its share of the `attention` that goes to the timeline; and
            `left_out`, the change in the log-likelihood without its events, which is below zero if they helped.
        by_date: The shares of attention, with a row for each other date of the query.
        log_likelihood: That of the answer, or of the query if there is no answer, in nats.
    """

    sources: pd.DataFrame
    by_date: pd.DataFrame
    log_likelihood: float


def _latest_events(timeline: datasets.Dataset, processor: TimestampProcessor, time: int, room: int) -> pd.DataFrame:
    """The `tokens`, `time` and `source` of the latest events up to `time` that fit in `room` tokens, oldest first."""
    times = corpus_times(timeline)
    if "source" not in timeline.column_names:
        raise ValueError("A receipt needs each event's source. Name its column with --source-column (source=).")
    names, index = corpus_labels(timeline, "source")
    order = np.argsort(times, kind="stable")
    rows, tokens, used = order[times[order] <= time][::-1], [], 0
    if not len(rows):
        raise ValueError(f"The query is dated {format_time(time)}, and every event is later than that.")
    for row in rows:
        ids = processor.tokenize([timeline[int(row)]["text"] or ""])[0]
        if (used := used + 1 + len(ids)) > room:
            break
        tokens.append(ids)
    if not tokens:
        if room < 2:
            raise ValueError("The query leaves no room in the context for any event. Shorten it, or raise the length.")
        logger.warning(f"The latest event has {len(ids):,} tokens, and only its last {room - 1:,} fit.")
        tokens = [ids[1 - room :]]
    if len(tokens) < len(times):
        later, older = len(times) - len(rows), len(rows) - len(tokens)
        logger.warning(f"Reading {len(tokens):,} events: {later:,} are after the query, and {older:,} do not fit.")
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
        timeline: A corpus with sources. The latest events up to `time` that fit the context are read.
        query, time: The last event, which has the "unknown" source.
        answer: Text that follows the query. If it is given, it alone is scored.
        other_times: Dates to move the query to, over the same events.
        context_length: By default the backbone's, up to 2,048 tokens.
    """
    (when,), others = read_times(time, "The query's time", time_format, processor.time_defaults).tolist(), []
    if len(other_times):
        others = read_times(other_times, "The query's other times", time_format, processor.time_defaults).tolist()
    asked: list[int] = []
    scored = processor.tokenize([require_text(query, "query")])[0]
    if answer is not None:
        asked, scored = continuation(processor, query, require_text(answer, "answer"))
    room = fit_context(model, context_length, MAX_CONTEXT) - len(processor.prefix_ids) - 1 - len(asked + scored)
    events = _latest_events(timeline, processor, when, room)

    def example(kept: pd.DataFrame, at: int) -> Example:
        ids = np.append(processor.source_ids(list(kept.source)), UNKNOWN_SOURCE)
        # With every event left out, an empty one still opens the query with a separator.
        tokens, times = [*kept.tokens, asked + scored], np.append(kept.time, at).astype(np.int64)
        if kept.empty and not processor.prefix_ids:
            tokens, times, ids = [[], *tokens], np.append(UNKNOWN_TIME, times), np.append(UNKNOWN_SOURCE, ids)
        return score_last(processor.join(tokens, times, ids), len(scored))

    sizes = events.tokens.map(len).to_numpy()

    def shares(at: int) -> pd.Series:
        inputs = {name: torch.from_numpy(row)[None].to(model.device) for name, row in example(events, at).items()}
        length = inputs.pop("labels").shape[1]
        with evaluating(model), AttentionTap(torch.arange(length - len(scored), length) - 1, length) as tap:
            model.get_decoder()(**inputs, use_cache=False)
        # A separator draws attention that is parked, as does the first token, so only the events' own tokens count.
        ends = length - len(asked + scored) - (sizes + 1)[::-1].cumsum()[::-1] + sizes
        weights = tap.mean().double().numpy()
        own = [weights[max(end - size, 1) : end].sum() for end, size in zip(ends, sizes, strict=True)]
        totals = pd.Series(own, events.source).groupby("source").sum()
        return totals / totals.sum()

    table = events.assign(size=sizes).groupby("source").agg(events=("size", "count"), tokens=("size", "sum"))
    kept = [events, *(events[events.source != name] for name in table.index)]
    whole, *without = log_likelihoods(model, processor, [example(part, when) for part in kept])
    table = table.assign(attention=shares(when), left_out=np.array(without) - whole)
    table = table.sort_values("attention", ascending=False, kind="stable")
    return Receipt(table, pd.DataFrame(map(shares, others), dates(others), table.index), float(whole))
