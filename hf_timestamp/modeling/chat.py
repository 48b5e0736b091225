"""Finds which message each token of a chat template belongs to."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_OPEN, _CLOSE = "\U0010fffd", "\U0010fffc"  # private-use characters, which no real text holds
_MARKED = re.compile(f"{_OPEN}([0-9]+){_CLOSE}")


def _content_spans(tokenizer: Any, messages: Sequence[Mapping[str, Any]], options: dict[str, Any]) -> tuple[str, list]:
    """The rendered chat, and where each message's content starts and ends in it."""
    marked = []
    for number, message in enumerate(messages):
        if not isinstance(content := message.get("content"), str):
            raise ValueError(f"The content of message {number} must be a string.")
        # The marks go inside the white space, which many templates trim.
        mark, start = f"{_OPEN}{number}{_CLOSE}", len(content) - len(content.lstrip())
        end = max(len(content.rstrip()), start)
        marked.append({**message, "content": content[:start] + mark + content[start:end] + mark + content[end:]})
    text = tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
    parts = _MARKED.split(tokenizer.apply_chat_template(marked, tokenize=False, **options))
    if "".join(parts[::2]) != text or parts[1::2] != [str(n) for n in range(len(messages)) for _ in range(2)]:
        raise ValueError("The chat template rewrites, drops or reorders messages, so their tokens cannot be dated.")
    return text, np.cumsum([len(part) for part in parts[:-1:2]]).reshape(-1, 2).tolist()


def split_chat(
    tokenizer: Any, messages: Sequence[Mapping[str, Any]], **options: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The token ids, each token's message, and whether it is part of a reply.

    A message runs from its header to the special token that closes it. The tokens after the last message, which prompt
    for a reply, get the number `len(messages)`.
    """
    text, spans = _content_spans(tokenizer, messages, options)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    ids, (firsts, lasts) = np.array(encoded["input_ids"], dtype=np.int64), np.array(encoded["offset_mapping"]).T
    special = np.isin(ids, [number for number, token in tokenizer.added_tokens_decoder.items() if token.special])
    ends, replies = [], np.zeros(len(ids), dtype=bool)
    for message, (start, end), (following, _) in zip(messages, spans, [*spans[1:], (len(text), 0)], strict=True):
        closing = np.flatnonzero(special & (firsts >= end) & (firsts < following))
        ends.append(closing[0] + 1 if len(closing) else int((firsts < end).sum()))
        replies[(lasts <= start).sum() : ends[-1]] = message["role"] == "assistant"
    return ids, np.searchsorted(ends, np.arange(len(ids)), side="right"), replies
