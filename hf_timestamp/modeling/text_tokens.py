"""Texts and chats to tokens. Users' text never becomes a control token, such as one that opens an event or a turn."""

import json
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

# A fast tokenizer keeps `split_special_tokens` as state, which another thread's call would change under this one.
_TOKENIZER_LOCK = threading.Lock()

# A message's content is found between two marks, made of private-use characters that no real text holds.
_MARK_START, _MARK_END = "\U0010fffd", "\U0010fffc"
_MARK = re.compile(f"{_MARK_START}([0-9]+){_MARK_END}")

Span = tuple[int, int]  # of characters
Messages = Sequence[Mapping[str, Any]]


def _special_tokens(tokenizer: Any) -> dict[int, str]:
    return {token_id: token.content for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}


def encode(tokenizer: Any, text: str | list[str], as_text: bool, **options: Any) -> Any:
    """The tokenizer's output with nothing added. With `as_text`, "<|endoftext|>" is spelled out like any other word."""
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False} | options
    with _TOKENIZER_LOCK:
        return tokenizer(text, split_special_tokens=as_text, **options)


def encode_keeping(tokenizer: Any, text: str, is_genuine: Callable[[int, Span], bool]) -> tuple[list[int], list[Span]]:
    """The ids and the character spans of a text's tokens, in which only some special tokens are meant as such.

    Args:
        is_genuine: Takes a special token's id and span. The others are spelled out, with the text around them.
    """
    special_ids = _special_tokens(tokenizer).keys()
    whole = encode(tokenizer, text, as_text=False, return_offsets_mapping=True)
    ids, spans = whole["input_ids"], whole["offset_mapping"]
    genuine = [index for index, token in enumerate(ids) if token in special_ids and is_genuine(token, spans[index])]
    new_ids: list[int] = []
    new_spans: list[Span] = []
    for before, after in zip([-1, *genuine], [*genuine, len(ids)], strict=True):
        run_ids, run_spans = ids[before + 1 : after], spans[before + 1 : after]
        if not special_ids.isdisjoint(run_ids):
            start = spans[before][1] if before >= 0 else 0
            end = spans[after][0] if after < len(ids) else len(text)
            run = encode(tokenizer, text[start:end], as_text=True, return_offsets_mapping=True)
            run_ids = run["input_ids"]
            run_spans = [(start + first, start + last) for first, last in run["offset_mapping"]]
        new_ids += run_ids + ids[after : after + 1]
        new_spans += run_spans + spans[after : after + 1]
    return new_ids, new_spans


def _blank_special_tokens(tokenizer: Any, content: Any) -> Any:
    """A copy of nested lists and dicts in which each special token's spelling is a run of "_" of the same length."""
    spellings = sorted(_special_tokens(tokenizer).values(), key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, spellings)))

    def blank(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda found: "_" * len(found[0]), value)
        if isinstance(value, Mapping):
            return {blank(key): blank(item) for key, item in value.items()}
        return [blank(item) for item in value] if isinstance(value, list | tuple) else value

    return blank(content)


def content_text(content: Any) -> str:
    """A message's content, which may be None or a list of text parts, as one string."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = content if isinstance(content, list | tuple) else [content]
    texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    for part, text in zip(parts, texts, strict=True):
        if not isinstance(text, str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise ValueError(f"A message's content must be a string or a list of text parts, and one is {kind!r}.")
    return "\n".join(texts)


def _function(call: Mapping[str, Any]) -> Mapping[str, Any]:
    return call.get("function", call)


def plain_messages(tokenizer: Any, messages: Messages, options: dict[str, Any]) -> list[dict[str, Any]]:
    """Messages whose contents are strings. Tool calls that the template would drop are written into the content."""
    plain = [{**message, "content": content_text(message.get("content"))} for message in messages]
    callers = [message for message in plain if message.get("tool_calls")]
    if callers and "tool_calls" not in tokenizer.get_chat_template(options.get("chat_template"), options.get("tools")):
        for message in callers:
            calls = json.dumps([_function(call) for call in message.pop("tool_calls")], ensure_ascii=False)
            message["content"] = f"{message['content']}\n<tool_call>{calls}</tool_call>".lstrip()
    return plain


def _marked(message: Mapping[str, Any], index: int) -> dict[str, Any]:
    """A message with marks around its content, and one after the name in each tool call."""
    mark, content, marked = f"{_MARK_START}{index}{_MARK_END}", message["content"], dict(message)
    if calls := message.get("tool_calls"):
        functions = [{**_function(call), "name": _function(call)["name"] + mark} for call in calls]
        marked["tool_calls"] = [
            {**call, "function": function} if "function" in call else function
            for call, function in zip(calls, functions, strict=True)
        ]
    if content.strip() or not calls:
        # The marks go inside the white space, which many templates trim.
        start = len(content) - len(content.lstrip())
        end = max(len(content.rstrip()), start)
        marked["content"] = content[:start] + mark + content[start:end] + mark + content[end:]
    return marked


def _content_spans(tokenizer: Any, messages: Messages, options: dict[str, Any]) -> tuple[str, list[Span]]:
    """The rendered chat, and where each message's content starts and ends in it, with its tool calls."""
    render = partial(tokenizer.apply_chat_template, tokenize=False, **options)
    text = render(list(messages))
    parts = _MARK.split(render([_marked(message, index) for index, message in enumerate(messages)]))
    pieces, marks = parts[::2], [int(mark) for mark in parts[1::2]]
    if "".join(pieces) != text or marks != sorted(marks) or len(set(marks)) != len(messages):
        raise ValueError("The chat template rewrites, drops or reorders messages, so their tokens cannot be dated.")

    def shared_length(other: str) -> int:
        return len(os.path.commonprefix([other, text]))

    places = np.cumsum([len(piece) for piece in pieces[:-1]])
    spans: list[Span] = []
    for index, message in enumerate(messages):
        own = places[np.equal(marks, index)].tolist()
        start, end = own[0], own[-1]
        if calls := message.get("tool_calls"):
            # A result may repeat its call's name. The arguments end just inside what the chat so far ends with.
            end = own[: len(calls) + 2 * bool(message["content"].strip())][-1]
            end = max(end, shared_length(render(list(messages[: index + 1])).rstrip()) - 1)
        if index and (calls or len(own) == 1):  # no mark opens it, so it starts after its prompt
            after_prompt = shared_length(render(list(messages[:index]), add_generation_prompt=True))
            start = after_prompt if spans[-1][1] <= after_prompt <= start else start
        spans.append((start, end))
    return text, spans


def _encode_chat(
    tokenizer: Any, messages: Messages, options: dict[str, Any], text: str, content_spans: list[Span]
) -> tuple[list[int], list[Span]]:
    """The tokens of a rendered chat. A special token counts as one only where the template itself wrote it."""
    extras = {name: options[name] for name in ("tools", "documents") if name in options}
    blank_messages, blank_extras = _blank_special_tokens(tokenizer, [list(messages), extras])
    blank_text = text
    if [blank_messages, blank_extras] != [list(messages), extras]:
        blank_text = tokenizer.apply_chat_template(blank_messages, tokenize=False, **options | blank_extras)
    if len(blank_text) != len(text):
        raise ValueError("The chat template acts on a special token inside a message, so that cannot stay text.")
    # The span of a message with tool calls holds the template's own tokens too.
    content_spans = [
        span for span, message in zip(content_spans, messages, strict=True) if not message.get("tool_calls")
    ]

    def is_genuine(token: int, span: Span) -> bool:
        first, last = span
        in_content = any(start <= first and last <= end for start, end in content_spans)
        return not in_content and blank_text[first:last] == text[first:last]

    return encode_keeping(tokenizer, text, is_genuine)


class ChatTokens(NamedTuple):
    """A rendered chat. The tokens after the last message, which prompt for a reply, count as one more message."""

    input_ids: np.ndarray
    message_index: np.ndarray  # of each token
    is_reply: np.ndarray  # whether each token is part of an assistant's message
    content_starts: np.ndarray  # the first token of each message's content, and then the number of tokens

    def with_lead_ins(self, lead_ins: Sequence[Sequence[int]]) -> "ChatTokens":
        """Puts some tokens before each message's content, and the last of them at the end. They are no reply."""
        lengths = np.array([len(tokens) for tokens in lead_ins])
        places = np.repeat(self.content_starts, lengths)
        return ChatTokens(
            input_ids=np.insert(self.input_ids, places, [token for tokens in lead_ins for token in tokens]),
            message_index=np.insert(self.message_index, places, np.repeat(np.arange(len(lengths)), lengths)),
            is_reply=np.insert(self.is_reply, places, False),
            content_starts=self.content_starts + lengths.cumsum(),
        )

    def window(self, first: int, first_scored: int, end: int) -> "ChatTokens":
        """The opening token and those from `first` to `end`, of which none before `first_scored` counts as a reply."""
        kept = np.append(0, np.arange(first, min(end, len(self.input_ids))))
        return ChatTokens(
            input_ids=self.input_ids[kept],
            message_index=self.message_index[kept.clip(min=first)],
            is_reply=self.is_reply[kept] & (kept >= first_scored),
            content_starts=np.searchsorted(kept, self.content_starts),
        )


def tokenize_chat(tokenizer: Any, messages: Messages, split_special_tokens: bool, **options: Any) -> ChatTokens:
    """Renders a chat, and finds which message each token belongs to.

    A message runs from its header to the special token that closes it.

    Args:
        tokenizer: One with a chat template.
        messages: From `plain_messages`.
        split_special_tokens: Whether a special token's spelling in a message stays text.
        options: Those of the tokenizer's `apply_chat_template`.
    """
    text, content_spans = _content_spans(tokenizer, messages, options)
    if split_special_tokens:
        tokens, token_spans = _encode_chat(tokenizer, messages, options, text, content_spans)
    else:
        tokens, token_spans = encode_keeping(tokenizer, text, is_genuine=lambda token, span: True)
    ids = np.array(tokens, dtype=np.int64)
    token_starts, token_ends = np.array(token_spans).T
    is_special = np.isin(ids, list(_special_tokens(tokenizer)))

    next_starts = [start for start, _ in content_spans[1:]] + [len(text)]
    content_starts, message_ends = [], []
    is_reply = np.zeros(len(ids), dtype=bool)
    for message, (start, end), next_start in zip(messages, content_spans, next_starts, strict=True):
        closing = np.flatnonzero(is_special & (token_ends > end) & (token_starts < next_start))
        message_end = closing[0] + 1 if len(closing) else int((token_starts < end).sum())
        content_starts.append((token_ends <= start).sum())
        is_reply[content_starts[-1] : message_end] = message["role"] == "assistant"
        message_ends.append(message_end)
    message_index = np.searchsorted(message_ends, np.arange(len(ids)), side="right")
    return ChatTokens(ids, message_index, is_reply, content_starts=np.array([*content_starts, len(ids)]))


def truncate_pair(first: list[int], second: list[int], room: int, strategy: bool | str, side: str) -> list[list[int]]:
    """A pair's tokens, cut to `room` together. `strategy` and `side` are a tokenizer's `truncation` and its side."""
    if strategy == "only_first":
        lengths = room - len(second), len(second)
    elif strategy == "only_second":
        lengths = len(first), room - len(first)
    else:
        shorter = min(len(first), len(second), room // 2)
        lengths = (shorter, room - shorter) if len(first) <= len(second) else (room - shorter, shorter)
    if min(lengths) < 0:
        raise ValueError(f"max_length leaves {room} tokens, and truncation={strategy!r} cannot cut a pair to that.")
    return [
        ids[:length] if side == "right" else ids[max(len(ids) - length, 0) :]
        for ids, length in zip((first, second), lengths, strict=True)
    ]
