"""Makes room in a trained model for later dates and new sources."""

from itertools import pairwise
from typing import Any

import datasets
import torch

from ..data.outliers import without_outliers
from ..data.store import corpus_times, how_read
from ..modeling import TimestampProcessor
from ..modeling.channel import TimeChannel
from ..modeling.clock import UNKNOWN_TIME
from ..modeling.sources import UNKNOWN_SOURCE
from .fitting import MIN_SOURCE_COUNT, check_sources, fit_knots, fit_quantiles, fit_sources
from .trained_times import set_trained_spans, trained_spans


def extend_timestamps(
    model: Any, processor: TimestampProcessor, corpus: datasets.Dataset, min_source_count: int = MIN_SOURCE_COUNT
) -> None:
    """Grows the range and the list of sources, in place, to cover `corpus`. No prediction changes until it trains.

    A new date starts out like the nearer end of the old range, and a new source like the "unknown" one.
    """
    config, times, trained_us = model.config, without_outliers(corpus_times(corpus)), trained_spans(model)
    times, (first, last) = times[times != UNKNOWN_TIME], config.time_range_us
    spans: list[tuple[int, int]] = []
    if config.range_us > 1 and len(times):
        spans += pairwise(fit_knots(times, last, max(last, int(times.max()))))
        spans += pairwise(fit_knots(times, min(first, int(times.min())), first)[::-1])
        if config.num_events:
            added = times[(times < first) | (times > last)]
            config.quantiles_us = fit_quantiles(added, config.quantiles_us, config.num_events)
            config.num_events += len(added)
    names = fit_sources(corpus, min_source_count)
    ids = processor.source_names.look_up(names)
    new = [name for name, number in zip(names, ids, strict=True) if number == UNKNOWN_SOURCE]
    processor.time_defaults = processor.time_defaults | how_read(corpus)["time_defaults"]
    processor.source_column = how_read(corpus)["source_column"] or processor.source_column
    processor.set_sources(check_sources(processor.sources + new))
    config.added_spans_us = config.added_spans_us + [list(span) for span in spans]
    config.num_sources = len(processor.sources) + 1 if processor.sources else 0
    getattr(model, "get_base_model", lambda: model)().processor = processor
    for channel in [module for module in model.modules() if isinstance(module, TimeChannel)]:  # PEFT keeps copies
        _grow(channel, TimeChannel(config).to(model.device))
    set_trained_spans(model, trained_us)


@torch.no_grad()
def _grow(channel: TimeChannel, larger: TimeChannel) -> None:
    """Every new row and column comes after the old ones, and those that reach the output start at zero."""
    old = channel.state_dict()
    if channel.source_table is not None and larger.source_table is not None:
        larger.source_table.weight[:] = channel.source_table.weight[UNKNOWN_SOURCE]
    for name, tensor in larger.state_dict().items():
        if name in old:
            tensor[tuple(map(slice, old[name].shape))] = old[name]
    larger.train(channel.training).requires_grad_(all(parameter.requires_grad for parameter in channel.parameters()))
    channel.config = larger.config
    for name, part in larger.named_children():
        setattr(channel, name, part)
