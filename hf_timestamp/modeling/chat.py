"""Finds which message each token of a chat template belongs to."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .plain_text import Span, blank_special_tokens, encode_keeping, special_tokens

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


def _encode_chat(
    tokenizer: Any, messages: Sequence[Mapping[str, Any]], options: dict[str, Any], text: str, contents: list
) -> tuple[list[int], list[Span]]:
    """The tokens of a rendered chat. A special token counts as one only where the template itself wrote it."""
    given = {name: options[name] for name in ("tools", "documents") if name in options}
    blank_messages, blank_given = blank_special_tokens(tokenizer, [list(messages), given])
    blank_text = tokenizer.apply_chat_template(blank_messages, tokenize=False, **options | blank_given)
    if len(blank_text) != len(text):
        raise ValueError("The chat template acts on a special token inside a message, so that cannot stay text.")

    def is_genuine(token: int, span: Span) -> bool:
        in_content = any(start <= span[0] and span[1] <= end for start, end in contents)
        return not in_content and blank_text[slice(*span)] == text[slice(*span)]

    return encode_keeping(tokenizer, text, is_genuine)


def split_chat(
    tokenizer: Any, messages: Sequence[Mapping[str, Any]], split_special_tokens: bool, **options: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The token ids, each token's message, and whether it is part of a reply.

    A message runs from its header to the special token that closes it. The tokens after the last message, which prompt
    for a reply, get the number `len(messages)`.
    """
    text, spans = _content_spans(tokenizer, messages, options)
    if split_special_tokens:
        tokens, offsets = _encode_chat(tokenizer, messages, options, text, spans)
    else:
        tokens, offsets = encode_keeping(tokenizer, text, lambda token, span: True)
    ids, (firsts, lasts) = np.array(tokens, dtype=np.int64), np.array(offsets).T
    special = np.isin(ids, list(special_tokens(tokenizer)))
    ends, replies = [], np.zeros(len(ids), dtype=bool)
    for message, (start, end), (following, _) in zip(messages, spans, [*spans[1:], (len(text), 0)], strict=True):
        closing = np.flatnonzero(special & (firsts >= end) & (firsts < following))
        ends.append(closing[0] + 1 if len(closing) else int((firsts < end).sum()))
        replies[(lasts <= start).sum() : ends[-1]] = message["role"] == "assistant"
    return ids, np.searchsorted(ends, np.arange(len(ids)), side="right"), replies
