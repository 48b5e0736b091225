"""Events to training examples: which pieces of text share a context, and the tokens of each context."""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets.fingerprint import Hasher

from ..modeling.configuration_timestamp import IGNORE_INDEX, UNKNOWN_SOURCE, UNKNOWN_TIME, require_choice
from ..modeling.processing_timestamp import Example, TimestampProcessor, append_tokens
from ..settings import CONTEXT_LENGTH, SAMPLINGS, RunSettings
from .store import corpus_times, corpus_windows, encode_column, read_column, row_bytes

TOKENIZE_BATCH_BYTES = 1_000_000


@dataclass(frozen=True)
class Pieces:
    """Pieces of text in order of stream, then time. A piece is an event, or a part of one that overfills a context.

    Attributes:
        event: The corpus row of each piece.
        offset: The index of its first token in that event.
        tokens_before: The tokens that all earlier pieces take, separators included; one longer than the others.
        stream_starts: The first piece of each stream, then the number of pieces.
        budget: The tokens that a context has for its pieces.
    """

    event: np.ndarray
    offset: np.ndarray
    tokens_before: np.ndarray
    stream_starts: np.ndarray
    budget: int

    @classmethod
    def cut(cls, lengths: np.ndarray, times: np.ndarray, streams: np.ndarray, budget: int) -> Self:
        """The pieces of events with these `lengths` in tokens, `times` and `streams`."""
        event = np.lexsort((times, streams)).astype(np.int32)
        room = budget - 1
        offset = np.zeros(len(event), dtype=np.int32)
        if lengths.max() > room:
            counts = np.maximum((lengths[event] + room - 1) // room, 1)
            event = np.repeat(event, counts)
            first_piece = np.repeat(np.cumsum(counts) - counts, counts)
            offset = ((np.arange(len(event)) - first_piece) * room).astype(np.int32)
        tokens_before = np.append(0, np.cumsum(np.minimum(lengths[event] - offset, room) + 1, dtype=np.int64))
        changes = np.flatnonzero(np.diff(streams[event])) + 1
        return cls(event, offset, tokens_before, np.concatenate([[0], changes, [len(event)]]), budget)

    def stream_of(self, piece: int) -> tuple[int, int]:
        """The first piece of this piece's stream, and that of the next stream."""
        number = np.searchsorted(self.stream_starts, piece, side="right")
        return int(self.stream_starts[number - 1]), int(self.stream_starts[number])

    def size(self, pieces: np.ndarray) -> np.ndarray:
        """The tokens that each of these pieces takes, with its separator."""
        return self.tokens_before[pieces + 1] - self.tokens_before[pieces]

    def fitting(self, ranked: np.ndarray) -> np.ndarray:
        """The first distinct pieces of `ranked` that fit one context, in order of time."""
        ranked = ranked[np.sort(np.unique(ranked, return_index=True)[1])]
        return np.sort(ranked[np.cumsum(self.size(ranked)) <= self.budget])


def _consecutive_starts(pieces: Pieces) -> np.ndarray:
    """The first piece of each context, then the number of pieces, when contexts are filled in order."""
    # For each piece, where a context that starts with it would end.
    limits = pieces.tokens_before[:-1] + pieces.budget
    ends = np.searchsorted(pieces.tokens_before, limits, side="right").astype(np.int32) - 1
    stream_ends = np.repeat(pieces.stream_starts[1:].astype(np.int32), np.diff(pieces.stream_starts))
    np.minimum(ends, stream_ends, out=ends)
    next_start = ends.data  # a memoryview, which a Python loop reads faster than an array
    starts = [0]
    while starts[-1] < len(ends):
        starts.append(next_start[starts[-1]])
    return np.array(starts)


def _random_context(pieces: Pieces, target: int, rng: np.random.Generator) -> np.ndarray:
    """Paper 002: the target, one recent event, and random earlier events of its stream."""
    first, _ = pieces.stream_of(target)
    earlier = rng.integers(first, max(target, first + 1), pieces.budget)
    return pieces.fitting(np.concatenate([[target, max(target - 1, first)], earlier]))


def _log_uniform_span(pieces: Pieces, times: np.ndarray, target: int, rng: np.random.Generator) -> np.ndarray:
    """Paper 000: events at evenly placed times in a span around the target.

    The span's length is log-uniform, from what one context of consecutive events covers up to the whole stream.
    """
    first, end = pieces.stream_of(target)
    stream = times[first:end]
    stream_tokens = int(pieces.tokens_before[end] - pieces.tokens_before[first])
    count = min(max(pieces.budget * len(stream) // stream_tokens, 1), len(stream))
    whole = int(stream[-1] - stream[0])
    if count == 1 or whole == 0:
        return _random_context(pieces, target, rng)
    span = int(whole * (count / len(stream)) ** rng.random())
    start = np.clip(times[target] - int(span * rng.random()), stream[0], stream[-1] - span)
    marks = start + np.linspace(0, span, count).astype(np.int64)
    # Of several events at one time, any may be drawn.
    found = stream[np.minimum(np.searchsorted(stream, marks), len(stream) - 1)]
    chosen = rng.integers(np.searchsorted(stream, found), np.searchsorted(stream, found, side="right"))
    return pieces.fitting(first + rng.permutation(chosen))


def tokenize_corpus(corpus: datasets.Dataset, processor: TimestampProcessor) -> datasets.Dataset:
    """The columns `input_ids` and `length`, cached by `datasets` for this corpus and tokenizer."""

    def tokenize(batch: pa.Table) -> pa.Table:
        tokens = pa.array(processor.tokenize(batch["text"].fill_null("").to_pylist()), pa.list_(pa.int32()))
        return pa.table({"input_ids": tokens, "length": pc.list_value_length(tokens)})

    tokenizer = processor.tokenizer
    # Pickling a vocabulary token by token takes most of a second, and a fast tokenizer can write itself out.
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer
    key = Hasher.hash((corpus._fingerprint, rules, "special tokens are text"))
    size = max(int(TOKENIZE_BATCH_BYTES / (row_bytes(corpus) + 1)), 2)
    settings = {"batched": True, "batch_size": size, "remove_columns": "text", "desc": "Tokenising"}
    parts = [
        window.select_columns("text")
        .with_format("arrow")
        .map(tokenize, new_fingerprint=f"{key}-{number}-{len(window)}", **settings)
        for number, window in enumerate(corpus_windows(corpus))
    ]
    return datasets.concatenate_datasets(parts)


def _streams(corpus: datasets.Dataset, times: np.ndarray) -> np.ndarray:
    """A number for each stream. An event with no stream stands alone, and undated events stay apart from dated ones."""
    streams = np.zeros(len(times), dtype=np.int32)
    if "stream" in corpus.column_names:
        streams = encode_column(corpus, "stream")[1]
        streams = np.where(streams < 0, -1 - np.arange(len(times), dtype=np.int32), streams)
    return 2 * streams + (times == UNKNOWN_TIME)


class TimelineDataset(torch.utils.data.Dataset):
    """The contexts of a corpus, for `TimestampCollator`. Tokens stay on disk, and each context is built when asked for.

    Args:
        corpus: From `load_corpus`, or one of its splits.
        processor: The model's.
        context_length: The most tokens in a context. A longer event is split over several. Written dates come on top
            and are not scored, so that the same text is scored with them and without.
        sampling: "consecutive" events of a stream, a "single" event, paper 002's "random" context, or paper 000's
            "log_uniform" span.
        dropout: The chance that a context loses its times, and that an event loses its source. This trains "time
            unknown" and the "unknown" source. Give 0 for evaluation.
        seed: With the epoch and the index, it fixes every draw, however many processes share the data.
        hide_times: Whether `dropout` applies to times too, and not only to sources.
    """

    def __init__(
        self,
        corpus: datasets.Dataset,
        processor: TimestampProcessor,
        context_length: int = CONTEXT_LENGTH,
        sampling: str = RunSettings.sampling,
        dropout: float = RunSettings.time_dropout,
        seed: int = 0,
        hide_times: bool = True,
    ) -> None:
        require_choice("sampling", sampling, SAMPLINGS)
        budget = context_length - len(processor.prefix_ids)
        if processor.unordered:
            budget -= 1  # its first event has a separator too
        if budget < 3:
            raise ValueError(f"context_length is {context_length}, which leaves no room for text.")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout is {dropout}; it must be at least 0 and less than 1.")
        times = corpus_times(corpus)
        if not len(times):
            raise ValueError("The corpus has no events.")
        self.processor = processor
        self.context_length = context_length
        self.sampling = sampling
        self.dropout = dropout
        self.hide_times = hide_times
        self.seed = seed
        self.epoch = 0
        self.tokens = tokenize_corpus(corpus, processor)
        lengths = read_column(self.tokens, "length").to_numpy()
        self.pieces = Pieces.cut(lengths, times, _streams(corpus, times), budget)
        if sampling == "single":
            self.starts = np.arange(len(self.pieces.event) + 1)
        else:
            self.starts = _consecutive_starts(self.pieces)
        self.times = times[self.pieces.event]
        self.shown_times = self.times  # those that the model is given, which a control replaces
        self.source_ids = np.full(len(self.times), UNKNOWN_SOURCE, dtype=np.int32)
        if "source" in corpus.column_names:
            names, index = encode_column(corpus, "source")
            self.source_ids = processor.source_names.look_up([*names, None]).astype(np.int32)[index[self.pieces.event]]
        self.labels = None
        if "labels" in corpus.column_names:
            self.labels = pc.list_flatten(read_column(corpus, "labels")).to_numpy().reshape(len(times), -1)

    @cached_property
    def _ids(self) -> pa.ChunkedArray:
        return self.tokens.data.column("input_ids")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_ids"}  # a worker maps the file itself

    @property
    def num_tokens(self) -> int:
        """The tokens of all the events, with a separator for each piece."""
        return int(self.pieces.tokens_before[-1])

    def set_epoch(self, epoch: int) -> None:
        """Gives each `epoch` its own draws. `TimestampTrainer` calls it."""
        self.epoch = epoch

    def with_times(self, times: np.ndarray) -> Self:
        """The same contexts, with other `times` on their pieces."""
        other = copy.copy(self)
        other.shown_times = times
        return other

    def shuffled(self, seed: int) -> Self:
        """The control: the same texts and the same dates, paired at random by this `seed`."""
        return self.with_times(np.random.default_rng(seed).permutation(self.times))

    def alone(self) -> Self:
        """The same pieces at the same times, each in a context of its own."""
        other = copy.copy(self)
        other.sampling = "single"
        other.starts = np.arange(len(self.times) + 1)
        return other

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        rng = np.random.default_rng([self.seed, self.epoch, index])
        chosen = np.arange(self.starts[index], self.starts[index + 1])
        if self.sampling == "random":
            chosen = _random_context(self.pieces, int(rng.choice(chosen)), rng)
        elif self.sampling == "log_uniform":
            chosen = _log_uniform_span(self.pieces, self.times, int(rng.choice(chosen)), rng)

        times = np.where(rng.random() < self.dropout and self.hide_times, UNKNOWN_TIME, self.shown_times[chosen])
        sources = np.where(rng.random(len(chosen)) < self.dropout, UNKNOWN_SOURCE, self.source_ids[chosen])
        return self._assemble(chosen, times, sources.astype(np.int64))

    def _assemble(self, chosen: np.ndarray, times: np.ndarray, sources: np.ndarray) -> Example:
        room = self.pieces.budget - 1
        rests = [self._ids[self.pieces.event[piece]].values.to_numpy()[self.pieces.offset[piece] :] for piece in chosen]
        ends_its_event = np.array([len(rest) <= room for rest in rests])
        example, text_spans, is_date = self.processor.join([rest[:room] for rest in rests], times, sources)
        if self.labels is not None:
            labels = np.full((len(example["input_ids"]), self.labels.shape[1]), IGNORE_INDEX)
            last_tokens = text_spans[ends_its_event, 1] - 1
            labels[last_tokens] = self.labels[self.pieces.event[chosen[ends_its_event]]]
            return example | {"labels": labels}
        if ends_its_event[-1]:  # the model should learn where an event ends
            example = append_tokens(example, [self.processor.separator_id])
        if self.processor.write_date is not None:
            example["labels"] = example["input_ids"].copy()
            example["labels"][np.flatnonzero(is_date)] = IGNORE_INDEX
            if not self.processor.prefix_ids:  # the first token is unscored without a date, so unscored with one
                example["labels"][text_spans[0, 0]] = IGNORE_INDEX
        return example
