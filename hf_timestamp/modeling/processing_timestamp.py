"""Texts, times and sources in; token-aligned model inputs out."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from transformers import BatchFeature, ProcessorMixin

from .chat import split_chat
from .clock import UNKNOWN_TIME
from .configuration_timestamp import require_choice
from .plain_text import encode, encode_keeping
from .privacy import PrivateByDefault
from .source_names import SourceNames
from .sources import UNKNOWN_SOURCE
from .times import TIME_OPTIONS, TimeFormat, parse_times
from .unordered import QUERY

Example = dict[str, np.ndarray]  # input_ids, timestamps and source_ids, each int64 (length,)
NOT_GIVEN: Any = ...  # the same object in the installed code and in a checkpoint's
MAX_EVENT_CHARACTERS = 10_000_000


def is_sequence(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes) and getattr(value, "ndim", 1) > 0


def _per_event(name: str, values: Any, rows: list[list[str]]) -> list[Any]:
    """One value for each event. A single value stands for its whole row, or for the whole batch."""
    values = list(values) if is_sequence(values) else [values] * len(rows)
    if len(values) != len(rows):
        raise ValueError(
            f"`text` has {len(rows)} rows but `{name}` has {len(values)}. A timeline is a nested list: "
            f"text=[[a, b]], {name}=[[x, y]]."
        )
    flat = []
    for number, (row, value) in enumerate(zip(rows, values, strict=True)):
        value = list(value) if is_sequence(value) else [value] * len(row)
        if len(value) != len(row):
            raise ValueError(f"text[{number}] has {len(row)} events but {name}[{number}] has {len(value)}.")
        flat += value
    return flat


class TimestampProcessor(PrivateByDefault, ProcessorMixin):
    """A tokenizer that stamps each token with its event's time and source.

    Args:
        tokenizer: The backbone's tokenizer.
        sources: The names that have their own embedding; `sources[i]` has the id i + 1.
        uses_time: Whether a call must give `timestamps`.
        can_pack: Whether the backbone keeps examples apart when they share a row.
        start_token: Whether the separator also opens the first event, if the tokenizer puts nothing before a text.
        encoder: Whether the backbone reads both ways. A row then ends as the tokenizer ends a text, as with [SEP].
        unordered: Whether the model is, and so takes `event_ids`.
        time_defaults: How the training file's times were read: its zone, date order, unit and latest year.
        source_column: The training file's column of sources, which the commands look for in other files.
    """

    tokenizer: Any

    def __init__(
        self,
        tokenizer: Any,
        sources: Sequence[str] = (),
        uses_time: bool = True,
        can_pack: bool = False,
        start_token: bool = False,
        encoder: bool = False,
        unordered: bool = False,
        chat_template: Any = None,
        time_defaults: dict[str, Any] | None = None,
        source_column: str | None = None,
    ) -> None:
        self.uses_time, self.can_pack, self.start_token, self.encoder = uses_time, can_pack, start_token, encoder
        self.unordered, self.time_defaults, self.source_column = unordered, time_defaults or {}, source_column
        self.set_sources(sources)
        super().__init__(tokenizer, chat_template=chat_template)

    def set_sources(self, sources: Sequence[str]) -> None:
        self._source_names = SourceNames(sources)
        self.sources = self._source_names.names

    @property
    def source_names(self) -> SourceNames:
        return self._source_names

    @property
    def model_input_names(self) -> list[str]:
        return ["input_ids", "attention_mask", "timestamps", "source_ids", *["event_ids"] * self.unordered]

    @property
    def separator_id(self) -> int:
        """The token between two events."""
        separator = self.tokenizer.eos_token_id
        if separator is None and (separator := self.tokenizer.sep_token_id) is None:
            raise ValueError("The tokenizer has no end-of-text token to put between events. Set its `eos_token`.")
        return separator

    @cached_property
    def prefix_ids(self) -> list[int]:
        """What comes before a text, such as a BOS token."""
        full = self.tokenizer("a", return_special_tokens_mask=True)
        return full["input_ids"][: full["special_tokens_mask"].index(0)] or [self.separator_id] * (
            self.start_token or self.unordered
        )

    @cached_property
    def suffix_ids(self) -> list[int]:
        full = self.tokenizer("a", return_special_tokens_mask=True)
        return full["input_ids"][len(full["input_ids"]) - full["special_tokens_mask"][::-1].index(0) :] * self.encoder

    def source_ids(self, names: Sequence[Any]) -> np.ndarray:
        """Each name's id. A name that has no embedding gets the "unknown" one, and is reported once."""
        self.source_names.report_unknown(names)
        return self.source_names.look_up(names)

    def time_format(self, **options: Any) -> TimeFormat:
        """Those options, over the training file's."""
        if unknown := [name for name in options if name not in TIME_OPTIONS]:
            hint = " Give a pair as a timeline: text=[[first, second]]." if unknown[0] == "text_pair" else ""
            raise TypeError(f"The processor has no argument `{unknown[0]}`.{hint}")
        options.setdefault("time_defaults", self.time_defaults)
        return TimeFormat(**options)

    def tokenize(self, texts: list[str], split_special_tokens: bool = True) -> list[list[int]]:
        return encode(self.tokenizer, texts, as_text=split_special_tokens)["input_ids"]

    def _tokenize_prompts(self, texts: list[str], split_special_tokens: bool) -> list[list[int]]:
        """As `tokenize`, but an encoder's mask token stays one, since that is how a masked LM is asked."""
        tokens, mask = self.tokenize(texts, split_special_tokens), self.tokenizer.mask_token
        for index, text in enumerate(texts):
            if split_special_tokens and self.encoder and mask is not None and mask in text:
                tokens[index] = encode_keeping(self.tokenizer, text, self._is_mask)[0]
        return tokens

    def _is_mask(self, token: int, span: tuple[int, int]) -> bool:
        return token == self.tokenizer.mask_token_id

    def join(self, tokens: Sequence[Any], times: np.ndarray, source_ids: np.ndarray, prefix: bool = True) -> Example:
        """One timeline from its events' tokens.

        A separator carries the time and source of the event that it opens, since it predicts that event's first token.
        """
        heads = [self.prefix_ids if prefix else []] + [[self.separator_id]] * (len(tokens) - 1)
        if self.unordered and len(tokens) > 1:
            # The opening token belongs to no event, so that the first event is written like the others.
            heads, tokens = [self.prefix_ids, *[[self.separator_id]] * len(tokens)], [[], *tokens]
            times = np.append(times.max() if times[-1] == UNKNOWN_TIME else times[-1], times)
            source_ids = np.append(UNKNOWN_SOURCE, source_ids)
        if len(tokens) == 1 and not len(heads[0]) + len(tokens[0]):
            heads = [[self.separator_id]]  # an empty prompt still needs a token to continue from
        events = list(zip(heads, tokens, strict=True))
        lengths = [len(head) + len(body) for head, body in events]
        numbers = {"event_ids": np.repeat([*range(len(events) - 1), QUERY], lengths)} if self.unordered else {}
        return numbers | {
            "input_ids": np.concatenate([np.asarray(part, dtype=np.int64) for event in events for part in event]),
            "timestamps": np.repeat(times, lengths),
            "source_ids": np.repeat(source_ids, lengths),
        }

    def __call__(
        self,
        text: Any,
        timestamps: Any = NOT_GIVEN,
        sources: Any = None,
        *,
        padding: bool | str | None = None,
        padding_side: str | None = None,
        truncation: bool | str = False,
        truncation_side: str | None = None,
        max_length: int | None = None,
        add_special_tokens: bool = True,
        split_special_tokens: bool = True,
        return_tensors: str | None = None,
        timestamp: Any = NOT_GIVEN,
        source: Any = None,
        **time_format: Any,
    ) -> BatchFeature:
        """Encodes a batch. Each row is one text, or a list of texts that form a timeline.

        Args:
            text: A text, a list of texts, or a list of timelines.
            timestamps: Times, nested like `text`. None says that a time is unknown.
            sources: Source names, nested like `text`.
            padding: True or "longest", "max_length", or False. By default, tensors are padded and lists are not.
            padding_side, truncation_side: "left" or "right"; by default the tokenizer's.
            split_special_tokens: Whether "<|endoftext|>" in a text stays text. Give False only for text of your own.
            timestamp, source: Other names for `timestamps` and `sources`.
            time_format: The fields of `TimeFormat`. By default, times are read as the training file's were.
        """
        form = self.time_format(**time_format)
        if (timestamp is not NOT_GIVEN and timestamps is not NOT_GIVEN) or (source is not None and sources is not None):
            raise TypeError("Give `timestamps` or `timestamp`, and `sources` or `source`, but not both of a pair.")
        timestamps = timestamp if timestamps is NOT_GIVEN else timestamps
        sources = source if sources is None else sources
        if timestamps is NOT_GIVEN:
            if self.uses_time:
                raise ValueError("This model uses time: give `timestamps`, or timestamps=None if the time is unknown.")
            timestamps = None
        rows = [list(row) if is_sequence(row) else [row] for row in (text if is_sequence(text) else [text])]
        if not rows:
            raise ValueError("`text` is empty.")
        for number, row in enumerate(rows):
            if not row or not all(isinstance(event, str) for event in row):
                raise ValueError(f"text[{number}] must be a string or a non-empty list of strings.")
            if max(map(len, row)) > MAX_EVENT_CHARACTERS:
                raise ValueError(f"text[{number}] has an event of more than {MAX_EVENT_CHARACTERS:,} characters.")
        times = parse_times([_per_event("timestamps", timestamps, rows)], form)
        ids = self.source_ids(_per_event("sources", sources, rows))
        tokens = self._tokenize_prompts([event for row in rows for event in row], split_special_tokens)

        ends = np.cumsum([len(row) for row in rows])
        spans = [slice(end - len(row), end) for row, end in zip(rows, ends, strict=True)]
        examples = [self.join(tokens[span], times[span], ids[span], add_special_tokens) for span in spans]
        suffix = self.suffix_ids * add_special_tokens
        if truncation and truncation != "do_not_truncate":
            side, keep = truncation_side or self.tokenizer.truncation_side, len(self.prefix_ids) * add_special_tokens
            limit = (max_length or self.tokenizer.model_max_length) - len(suffix)
            examples = [_truncate(example, limit, side, keep) for example in examples]
        return self._batch([append(e, suffix) for e in examples], padding, padding_side, max_length, return_tensors)

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        *,
        tokenize: bool = True,
        return_labels: bool = False,
        reply_timestamp: Any = NOT_GIVEN,
        reply_source: Any = None,
        padding: bool | str | None = None,
        padding_side: str | None = None,
        return_tensors: str | None = None,
        return_dict: bool = True,
        split_special_tokens: bool = True,
        **options: Any,
    ) -> Any:
        """Encodes a chat, or a list of chats, whose messages also have a "timestamp" and perhaps a "source".

        Args:
            return_labels: Adds `labels` that score only the assistant's messages and the tokens that close them.
            reply_timestamp, reply_source: Those of the reply that `add_generation_prompt` opens. By default, the last
                message's time and the "unknown" source.
            split_special_tokens: Whether "<|im_start|>" in a message stays text, so that it cannot forge a turn.
            options: The fields of `TimeFormat`, and the options of the tokenizer's `apply_chat_template`.
        """
        time_format = self.time_format(**{name: options.pop(name) for name in TIME_OPTIONS if name in options})
        options = {"chat_template": self.chat_template if isinstance(self.chat_template, str) else None} | options
        if not tokenize:
            return self.tokenizer.apply_chat_template(conversation, tokenize=False, **options)
        if not return_dict or {"truncation", "max_length"} & set(options):
            raise ValueError("A chat is returned whole, and as a dict with its times. Drop messages to shorten it.")
        if self.unordered:
            raise ValueError("A chat has an order, and this model is unordered.")
        examples = []
        for chat in [conversation] if isinstance(conversation[0], Mapping) else conversation:
            for number, message in enumerate(chat):
                if self.uses_time and "timestamp" not in message and message["role"] != "system":
                    raise ValueError(f'Message {number} has no "timestamp". Give None if its time is unknown.')
            stamps, names = ([message.get(key) for message in chat] for key in ("timestamp", "source"))
            stamps.append(stamps[-1] if reply_timestamp is NOT_GIVEN else reply_timestamp)
            ids, owners, replies = split_chat(self.tokenizer, chat, split_special_tokens, **options)
            times, sources = parse_times([stamps], time_format), self.source_ids([*names, reply_source])
            labels = {"labels": np.where(replies, ids, -100)} if return_labels else {}
            examples.append({"input_ids": ids, "timestamps": times[owners], "source_ids": sources[owners]} | labels)
        return self._batch(examples, padding, padding_side, None, return_tensors)

    def _batch(
        self,
        examples: list[Example],
        padding: bool | str | None,
        padding_side: str | None,
        max_length: int | None,
        return_tensors: str | None,
    ) -> BatchFeature:
        examples = [e | {"attention_mask": np.ones_like(e["input_ids"])} for e in examples]
        if padding or (padding is None and return_tensors):
            if padding == "max_length" and max_length is None:
                raise ValueError('padding="max_length" needs `max_length`.')
            length = max(len(e["input_ids"]) for e in examples) if padding != "max_length" else max_length
            if padding != "do_not_pad":
                examples = [self.pad_example(e, length or 0, padding_side) for e in examples]
        names = [name for name in (*self.model_input_names, "labels") if name in examples[0]]
        names = [name for name in names if self.sources or name != "source_ids"]
        return BatchFeature({name: [e[name].tolist() for e in examples] for name in names}, tensor_type=return_tensors)

    def pad_example(self, example: Example, length: int, side: str | None = None) -> Example:
        side = side or self.tokenizer.padding_side
        require_choice("padding_side", side, ("left", "right"))
        pad_id = self.separator_id if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id
        fill = {"input_ids": pad_id, "timestamps": UNKNOWN_TIME, "source_ids": UNKNOWN_SOURCE, "labels": -100}
        missing = max(length - len(example["input_ids"]), 0)
        widths = (missing, 0) if side == "left" else (0, missing)
        return {
            name: np.pad(values, [widths] + [(0, 0)] * (values.ndim - 1), constant_values=fill.get(name, 0))
            for name, values in example.items()
        }


def append(example: Example, ids: list[int]) -> Example:
    """Adds tokens to the last event."""
    longer = {name: np.append(values, values[-1:].repeat(len(ids))) for name, values in example.items()}
    longer["input_ids"][len(example["input_ids"]) :] = ids
    return longer


def _truncate(example: Example, max_length: int, side: str, prefix_length: int) -> Example:
    require_choice("truncation_side", side, ("left", "right"))
    if max_length <= prefix_length:
        raise ValueError(f"max_length is {max_length}, which leaves no room for text.")
    excess = len(example["input_ids"]) - max_length
    if excess <= 0:
        return example
    start = prefix_length if side == "left" else max_length
    return {name: np.delete(values, slice(start, start + excess)) for name, values in example.items()}


TimestampProcessor.register_for_auto_class()
