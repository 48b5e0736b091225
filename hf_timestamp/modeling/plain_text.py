"""Tokenises users' text so that it cannot become a control token, such as one that opens an event or a turn."""

import re
import threading
from collections.abc import Callable, Mapping
from typing import Any

# A fast tokenizer keeps `split_special_tokens` as state, which another thread's call would change under this one.
_TOKENIZER_LOCK = threading.Lock()

Span = tuple[int, int]


def special_tokens(tokenizer: Any) -> dict[int, str]:
    return {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}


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
    specials, whole = special_tokens(tokenizer), encode(tokenizer, text, as_text=False, return_offsets_mapping=True)
    ids, spans = whole["input_ids"], whole["offset_mapping"]
    genuine = [index for index, number in enumerate(ids) if number in specials and is_genuine(number, spans[index])]
    new_ids: list[int] = []
    new_spans: list[Span] = []
    for before, after in zip([-1, *genuine], [*genuine, len(ids)], strict=True):
        run_ids, run_spans = ids[before + 1 : after], spans[before + 1 : after]
        if not specials.keys().isdisjoint(run_ids):
            start = spans[before][1] if before >= 0 else 0
            end = spans[after][0] if after < len(ids) else len(text)
            run = encode(tokenizer, text[start:end], as_text=True, return_offsets_mapping=True)
            run_ids = run["input_ids"]
            run_spans = [(start + first, start + last) for first, last in run["offset_mapping"]]
        new_ids += run_ids + ids[after : after + 1]
        new_spans += run_spans + spans[after : after + 1]
    return new_ids, new_spans


def blank_special_tokens(tokenizer: Any, content: Any) -> Any:
    """A copy of nested lists and dicts in which each special token's spelling is a run of "_" of the same length."""
    spellings = sorted(special_tokens(tokenizer).values(), key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, spellings)))

    def blank(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda found: "_" * len(found[0]), value)
        if isinstance(value, Mapping):
            return {blank(key): blank(item) for key, item in value.items()}
        return [blank(item) for item in value] if isinstance(value, list | tuple) else value

    return blank(content)
