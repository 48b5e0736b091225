"""One text, scored under many times and sources."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..modeling.processing_timestamp import Example, TimestampProcessor
from ..training.evaluation import fit_context
from ..training.scoring import log_likelihoods

TOKENS_AT_ONCE = 65_536


def require_text(text: Any, name: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise ValueError(f"The {name} is {text!r:.60}. It must be one string, and not an empty one.")
    return text


def continuation(processor: TimestampProcessor, prompt: str, text: str) -> tuple[list[int], list[int]]:
    """The tokens of a prompt, and of a text after it. A space is put between two words, as in running text."""
    spaced = text[0].isalnum() and text[0] < "\u0e00"  # from Thai on, scripts have no spaces or need none here
    whole, given = processor.tokenize([prompt + " " * (spaced and not prompt[-1:].isspace()) + text, prompt])
    shared = next((n for n, pair in enumerate(zip(whole, given, strict=False)) if pair[0] != pair[1]), len(given))
    return whole[:shared], whole[shared:]


class Passage:
    """Tokens to score. More than a context of them are cut into windows, and each window follows the `given` tokens."""

    def __init__(self, processor: TimestampProcessor, tokens: Sequence[int], given: Sequence[int], length: int) -> None:
        self.processor, self.tokens = processor, tokens
        # Without a token before it, the first would go unscored.
        self.given = list(given) or [processor.separator_id] * (not processor.prefix_ids)
        room = length - len(self.given) - len(processor.prefix_ids)
        if room < 1:
            raise ValueError(f"The prompt has {len(given):,} tokens, and leaves no room in a context of {length:,}.")
        self.windows = np.array_split(np.array(tokens), -(-len(tokens) // room))

    @classmethod
    def of(cls, model: Any, processor: TimestampProcessor, text: str) -> "Passage":
        return cls(processor, processor.tokenize([require_text(text, "text")])[0], [], fit_context(model, None))

    def examples(self, time: int, source_id: int) -> list[Example]:
        joined = [
            self.processor.join([np.append(self.given, window)], np.array([time]), np.array([source_id]))
            for window in self.windows
        ]
        return [score_last(example, len(window)) for example, window in zip(joined, self.windows, strict=True)]

    def scores(self, model: Any, times: Any, source_ids: Any) -> np.ndarray:
        """The log-likelihood under each pair of a time and a source. Either may be a single value."""
        pairs = np.stack(np.broadcast_arrays(times, source_ids), axis=-1)
        size, found = max(TOKENS_AT_ONCE // len(self.tokens), 1), []
        for start in range(0, len(pairs), size):
            examples = [example for pair in pairs[start : start + size] for example in self.examples(*pair)]
            found.append(log_likelihoods(model, self.processor, examples))
        return np.concatenate(found).reshape(len(pairs), -1).sum(-1)


def score_last(example: Example, count: int) -> Example:
    """The example with labels on its last `count` tokens alone."""
    ids = example["input_ids"]
    return example | {"labels": np.where(np.arange(len(ids)) >= len(ids) - count, ids, -100)}


def dates(times_us: Any) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(np.asarray(times_us, dtype=np.int64).view("datetime64[us]"), tz="UTC", name="time")


def one_line(text: Any, width: int = 40) -> str:
    """A user's text as a label: short, and with no control character."""
    plain = "".join(c if c.isprintable() else " " for c in str(text)[: width + 1])
    return plain if len(plain) <= width else f"{plain[: width - 1]}…"
