"""Events to a classifier's examples."""

import logging
from collections.abc import Sequence

import datasets
import numpy as np

from ..modeling.processing_timestamp import Example, TimestampProcessor, append_tokens
from ..settings import CONTEXT_LENGTH, RunSettings
from .contexts import Contexts, Pieces, source_ids, tokenize_corpus
from .store import corpus_times, encode_column, read_column

logger = logging.getLogger(__name__)


def find_classes(corpus: datasets.Dataset) -> list[str]:
    """The names in the column `label`, in order."""
    names = encode_column(corpus, "label")[0]
    if len(names) < 2:
        raise ValueError(f"The label column holds only {names}, and a classifier needs at least two classes.")
    return sorted(names, key=int if all(name.isdecimal() for name in names) else str)


class ClassDataset(Contexts):
    """Each event alone, for `TimestampPaddingCollator`, in the corpus's order.

    Args:
        corpus: From `load_corpus`. If it was read with `label=`, each example has a `label`.
        processor: The model's.
        classes: The model's, in order.
        context_length: The most tokens in an example. A longer text loses its end.
        dropout, seed, hide_times: As in `TimelineDataset`.
    """

    def __init__(
        self,
        corpus: datasets.Dataset,
        processor: TimestampProcessor,
        classes: Sequence[str],
        context_length: int = CONTEXT_LENGTH,
        dropout: float = RunSettings.time_dropout,
        seed: int = 0,
        hide_times: bool = True,
    ) -> None:
        times = corpus_times(corpus)
        super().__init__(corpus, processor, context_length, dropout, seed, hide_times)
        self.labels = None
        if "label" in corpus.column_names:
            names, index = encode_column(corpus, "label")
            numbers = {name: number for number, name in enumerate(classes)}
            if new := [name for name in names if name not in numbers]:
                raise ValueError(
                    f"The model has no class {new[0]!r}; its own are {list(classes)[:40]}. To add a class, train from "
                    "the pretrained model again."
                )
            self.labels = np.array([numbers[name] for name in names])[index]
        self.tokens = tokenize_corpus(corpus, processor)
        sizes = read_column(self.tokens, "length").to_numpy() + len(processor.prefix_ids + processor.suffix_ids)
        if num_cut := (sizes > context_length).sum():
            logger.info(f"Of {num_cut:,} longer texts, the first {context_length:,} tokens are read.")
        events = np.arange(len(times))
        self._set_pieces(Pieces.apart(events, 0 * events, sizes.clip(1, context_length), context_length), times)
        self.source_ids = source_ids(corpus, processor)

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        times, sources = self._drop_out(self.shown_times[[index]], self.source_ids[[index]], self._draws(index))
        room = self.context_length - len(self.processor.suffix_ids)
        tokens = self._cell("input_ids", index)[:room]
        example = self.processor.join_within(room, "right", [tokens], times, sources, add_prefix=True)
        example = append_tokens(example, self.processor.suffix_ids)
        return example if self.labels is None else example | {"label": self.labels[index]}
