"""Events to training examples."""

import copy
from functools import cached_property
from typing import Any, Self

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets.fingerprint import Hasher

from ..modeling.clock import UNKNOWN_TIME
from ..modeling.configuration_timestamp import require_choice
from ..modeling.processing_timestamp import Example, TimestampProcessor, append
from ..modeling.sources import UNKNOWN_SOURCE
from .sampling import SAMPLINGS, Pieces, consecutive_starts, log_uniform_span, random_context
from .store import column, corpus_labels, corpus_times, row_bytes, windows

TOKENIZE_BATCH_BYTES = 1_000_000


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
        for number, window in enumerate(windows(corpus))
    ]
    return datasets.concatenate_datasets(parts)


def _streams(corpus: datasets.Dataset, times: np.ndarray) -> np.ndarray:
    """A number for each stream. An event with no stream stands alone, and undated events stay apart from dated ones."""
    streams = np.zeros(len(times), dtype=np.int32)
    if "stream" in corpus.column_names:
        streams = corpus_labels(corpus, "stream")[1]
        streams = np.where(streams < 0, -1 - np.arange(len(times), dtype=np.int32), streams)
    return 2 * streams + (times == UNKNOWN_TIME)


class TimelineDataset(torch.utils.data.Dataset):
    """The contexts of a corpus, for `TimestampCollator`. Tokens stay on disk, and each context is built when asked for.

    Args:
        context_length: The most tokens in a context. A longer event is split over several.
        sampling: "consecutive" events of a stream, a "single" event, paper 002's "random" context, or paper 000's
            "log_uniform" span.
        dropout: The chance that a context loses its times, and that an event loses its source. This trains "time
            unknown" and the "unknown" source. Give 0 for evaluation.
        seed: With the epoch and the index, it fixes every draw, however many processes share the data.
    """

    def __init__(
        self,
        corpus: datasets.Dataset,
        processor: TimestampProcessor,
        context_length: int = 512,
        sampling: str = "consecutive",
        dropout: float = 0.1,
        seed: int = 0,
    ) -> None:
        require_choice("sampling", sampling, SAMPLINGS)
        budget = (
            context_length - len(processor.prefix_ids) - processor.unordered
        )  # whose first event has a separator too
        if budget < 3:
            raise ValueError(f"context_length is {context_length}, which leaves no room for text.")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout is {dropout}; it must be at least 0 and less than 1.")
        times = corpus_times(corpus)
        if not len(times):
            raise ValueError("The corpus has no events.")
        self.processor, self.sampling, self.dropout, self.seed, self.epoch = processor, sampling, dropout, seed, 0
        self.tokens = tokenize_corpus(corpus, processor)
        self.pieces = Pieces.cut(column(self.tokens, "length").to_numpy(), times, _streams(corpus, times), budget)
        self.starts = np.arange(len(self.pieces.cost)) if sampling == "single" else consecutive_starts(self.pieces)
        self.times = self.stamps = times[self.pieces.event]
        self.source_ids = np.full(len(self.times), UNKNOWN_SOURCE, dtype=np.int32)
        if "source" in corpus.column_names:
            names, index = corpus_labels(corpus, "source")
            self.source_ids = processor.source_names.look_up([*names, None]).astype(np.int32)[index[self.pieces.event]]
        self.labels = None
        if "labels" in corpus.column_names:
            self.labels = pc.list_flatten(column(corpus, "labels")).to_numpy().reshape(len(times), -1)

    @cached_property
    def _ids(self) -> pa.ChunkedArray:
        return self.tokens.data.column("input_ids")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_ids"}  # a worker maps the file itself

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def with_times(self, times: np.ndarray) -> Self:
        """The same contexts, with other times on their pieces."""
        other = copy.copy(self)
        other.stamps = times
        return other

    def shuffled(self, seed: int) -> Self:
        """The control: the same texts and the same dates, paired at random."""
        return self.with_times(np.random.default_rng(seed).permutation(self.times))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        rng = np.random.default_rng([self.seed, self.epoch, index])
        chosen = np.arange(self.starts[index], self.starts[index + 1])
        if self.sampling == "random":
            chosen = random_context(self.pieces, int(rng.choice(chosen)), rng)
        elif self.sampling == "log_uniform":
            chosen = log_uniform_span(self.pieces, self.times, int(rng.choice(chosen)), rng)

        times = np.where(rng.random() < self.dropout, UNKNOWN_TIME, self.stamps[chosen])
        sources = np.where(rng.random(len(chosen)) < self.dropout, UNKNOWN_SOURCE, self.source_ids[chosen])
        return self._assemble(chosen, times, sources.astype(np.int64))

    def _assemble(self, chosen: np.ndarray, times: np.ndarray, sources: np.ndarray) -> Example:
        room = self.pieces.budget - 1
        rests = [self._ids[self.pieces.event[i]].values.to_numpy()[self.pieces.offset[i] :] for i in chosen]
        tokens = [rest[:room] for rest in rests]
        heads = self._heads(chosen)
        bodies = [np.concatenate(parts) for parts in zip(heads, tokens, strict=True)]
        example = self.processor.join(bodies, times, sources)
        # Where each event's own tokens end, counted from the back, since only a BOS token or none leads the first.
        sizes = np.array([1 + len(body) for body in bodies])
        ends = len(example["input_ids"]) - sizes.sum() + np.cumsum(sizes)
        finished = np.array([len(rest) <= room for rest in rests])
        if self.labels is not None:
            labels = np.full((len(example["input_ids"]), self.labels.shape[1]), -100)
            labels[ends[finished] - 1] = self.labels[self.pieces.event[chosen[finished]]]
            return example | {"labels": labels}
        if finished[-1]:  # the model should learn where an event ends
            example = append(example, [self.processor.separator_id])
        if any(map(len, heads)):
            example["labels"] = example["input_ids"].copy()
            for end, head, body in zip(ends, heads, tokens, strict=True):
                example["labels"][end - len(body) - len(head) : end - len(body)] = -100
            if not self.processor.prefix_ids:  # unscored without a head, so unscored with one
                example["labels"][len(heads[0])] = -100
        return example

    def _heads(self, chosen: np.ndarray) -> list[np.ndarray]:
        """Tokens to write before each piece, which are read but never scored."""
        return [np.empty(0, dtype=np.int64)] * len(chosen)
