"""The first step of training: the time channel starts from what the corpus and the backbone already know."""

import logging
from typing import Any

import numpy as np

from ..modeling.configuration_timestamp import UNKNOWN_TIME
from ..modeling.integrations import active_channel
from ..modeling.placement import whole_tensor
from ..modeling.processing_timestamp import TimestampProcessor
from ..modeling.time_lexicon import CountedLexicon
from .counts import fill_lexicon
from .date_response import PROBE_TEXTS, PROBE_TOKENS, Probe, start_layer_shifts
from .dated_texts import can_read, read_texts

logger = logging.getLogger(__name__)

CENTRING_TIMES = 10_000


def start_time_channel(
    model: Any, examples: Any, processor: TimestampProcessor | None = None, epochs: float = 1
) -> None:
    """Fills the lexicon from the corpus's counts, and the shifted layers from the backbone's response to written dates.

    `TimestampTrainer` calls it. With another trainer, call it last before training, and `model.eval()` afterwards: in
    training mode, a text reads counts that leave out its own stretch of time.

    Args:
        model: A converted model, with or without an adapter. Layers that have been trained stay as they are.
        examples: The training set: a `TimelineDataset`, or indexable examples with `input_ids` and `timestamps`.
        processor: By default, the one that conversion made.
        epochs: How often training will pass over the examples. A long run over restated facts does better uncounted.
    """
    if probe := count_texts(model, examples, processor, epochs):
        start_layer_shifts(model, probe)


def count_texts(model: Any, examples: Any, processor: TimestampProcessor | None, epochs: float) -> Probe | None:
    """Fills the lexicon. Returns what the shifted layers should start from, if they should."""
    channel = active_channel(model)
    processor = processor or getattr(examples, "processor", None) or model.processor
    lexicon = channel.lexicon if isinstance(channel.lexicon, CountedLexicon) else None
    shifts = channel.layer_shifts
    # Where the date is written, the backbone responds to it by itself.
    respond = model.config.write_date is None and processor is not None
    respond = respond and shifts is not None and not whole_tensor(shifts.weight).any()
    if lexicon is None and not respond:
        return None
    if not can_read(examples):
        logger.warning("The training set cannot be indexed for its tokens and times, so time starts from nothing.")
        return None

    texts = read_texts(examples)
    if lexicon is not None:
        outcome = fill_lexicon(lexicon, texts, epochs)
        if outcome != "counted" and lexicon.num_texts:
            lexicon.requires_grad_(False)  # the old counts may hold these very texts
        lines = channel.knot_shift
        if outcome == "facts" and lines is not None and not whole_tensor(lines.weight).any():
            lines.calendar.is_on.fill_(1)  # between two training dates, a fact most often changes with the year
    times = texts.times[texts.times != UNKNOWN_TIME]
    if not respond or not len(times):
        return None
    rows = np.linspace(0, len(examples) - 1, PROBE_TEXTS).astype(int).tolist()
    openings = [np.ravel(examples[row]["input_ids"])[len(processor.prefix_ids) :][:PROBE_TOKENS] for row in rows]
    return Probe(processor, openings, times[:: len(times) // CENTRING_TIMES + 1])


def end_training(model: Any) -> None:
    """Makes the lexicon give its whole table in training mode too, and as trainable as the rest of the channel."""
    channel = active_channel(model)
    if isinstance(channel.lexicon, CountedLexicon):
        channel.lexicon.training_rates = None
        channel.lexicon.requires_grad_(channel.projection.weight.requires_grad)
