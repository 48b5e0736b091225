"""The time and the source of a call that gives none, and the note on a time outside the trained range."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils import cached_file

from .configuration_timestamp import TimestampConfig
from .constants import QUERY_EVENT, UNKNOWN_TIME
from .processing_timestamp import SourceNames
from .time_parsing import NOW, UNKNOWN, TimeFormat, format_time, parse_call_times

DEFAULTS = ("default_timestamp", "default_source")


def saved_reading(name_or_path: Any, **hub: Any) -> dict[str, Any]:
    """The settings of a checkpoint's processor, or none if it was saved without one."""
    path = cached_file(name_or_path, "processor_config.json", _raise_exceptions_for_missing_entries=False, **hub)
    return {} if path is None else json.loads(Path(path).read_bytes())


def resolve_defaults(config: TimestampConfig, sources: list[str], time_defaults: dict[str, Any] | None) -> None:
    """Reads the config's defaults as a processor with these `sources` and `time_defaults` would."""
    text = config.default_timestamp
    if text not in (None, NOW, UNKNOWN):
        try:
            (time_us,) = parse_call_times([text], TimeFormat(time_defaults=time_defaults)).tolist()
        except ValueError as error:
            raise ValueError(f'default_timestamp must be a time, "now" or "unknown": {error}') from None
        if time_us == UNKNOWN_TIME:
            config.default_timestamp = UNKNOWN
        elif not _means_alone(text, time_us):
            config.default_timestamp = f"{np.datetime64(time_us, 'us')}Z"
    name = config.default_source
    if name is None:
        config.default_source_ids = {}
    elif not config.default_source_ids.get(name):  # an id never changes, and an adapter's base may lack the name
        names = SourceNames(sources)
        names.report_unknown([name])
        config.default_source_ids = {name: int(names.look_up([name])[0])}


def _means_alone(text: str, time_us: int) -> bool:
    """Whether a spelling gives this time without the training file's zone, date order or unit."""
    try:
        return parse_call_times([text])[0] == time_us
    except ValueError:
        return False


def _default_time(config: TimestampConfig) -> int:
    time_us = int(parse_call_times([config.default_timestamp])[0])
    if config.write_date is not None and time_us != UNKNOWN_TIME:
        raise ValueError(
            "This model reads a written date, which `default_timestamp` cannot add to tokens. Build the inputs with "
            "the processor, or run `hf-timestamp export`, whose tokenizer writes the date."
        )
    return time_us


def _default_source_id(config: TimestampConfig) -> int:
    if config.default_source not in config.default_source_ids:
        raise ValueError("Give `default_source` to from_pretrained or to model.set_defaults, which look up its id.")
    return config.default_source_ids[config.default_source]


def default_inputs(config: TimestampConfig, inputs: dict[str, Any]) -> dict[str, int]:
    """What every token gets for those `TIME_INPUTS` that a call leaves to the defaults."""
    values = {}
    if inputs.get("timestamps") is None and config.default_timestamp is not None:
        if config.uses_time:
            values["timestamps"] = _default_time(config)
        if config.unordered and inputs.get("event_ids") is None:
            values["event_ids"] = QUERY_EVENT
    if inputs.get("source_ids") is None and config.default_source is not None and config.num_sources:
        values["source_ids"] = _default_source_id(config)
    return values


def note_once(holder: Any, kind: str, message: str) -> None:
    """Warns, unless the `holder` has already given a note of this kind."""
    noted = vars(holder).setdefault("_noted", set())
    if kind not in noted:
        noted.add(kind)
        warnings.warn(message, stacklevel=2)


@contextmanager
def without_range_note(channel: Any) -> Iterator[None]:
    """For scoring, which reads the future on purpose. A later call still gets the note."""
    before = vars(channel).get("_noted", set())
    channel._noted = before | {"range"}
    try:
        yield
    finally:
        channel._noted = before | (channel._noted - {"range"})


def note_time_outside_range(channel: Any, timestamps: Tensor, padding_mask: Tensor | None) -> None:
    """Says once that a time lies outside the trained range."""
    config = channel.config
    if torch.compiler.is_compiling() or not config.reads_dates or config.range_us <= 1:
        return
    first, last = config.time_range_us
    times = timestamps.cpu()
    is_outside = ((times < first) | (times > last)) & (times != UNKNOWN_TIME)
    if padding_mask is not None:
        is_outside &= padding_mask[:, -times.shape[1] :].cpu() != 0
    if is_outside.any():
        time_us = int(times[is_outside][0])
        note_once(
            channel,
            "range",
            f"{format_time(time_us)} is outside the range that this model was trained on, {format_time(first)} to "
            f"{format_time(last)}. It has learned nothing of that time, and treats it much like the nearer end.",
        )
