"""Turns `timestamps` and `source_ids` into inputs that any backbone understands."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from .channel import Timing
from .clock import UNKNOWN_TIME, check_timestamps
from .generators import elapsed_us
from .key_bias import ATTENTION, BIAS_KEYWORD, use_key_bias
from .lexicon import Usage
from .rotary import KEYWORD, layer_types, own_rope, turn
from .sources import UNKNOWN_SOURCE
from .unordered import SHARED, arrange, check_reach

# Our inputs, which have a value for each token, and what stands in for one that is not given.
COLUMNS = {"timestamps": UNKNOWN_TIME, "source_ids": UNKNOWN_SOURCE, "event_ids": SHARED}
# The shift of the last hidden states travels to the decoder's forward hook under this keyword.
OUTPUT_KEYWORD = "time_output_shift"
# What this release of transformers calls the cache.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


def require_timestamps(timestamps: Tensor | None) -> Tensor:
    if timestamps is None:
        raise ValueError(
            "This model uses time, but the call has no `timestamps`. Build the inputs with "
            "processor(text=..., timestamps=...), and give None for a text whose time is unknown. In a Trainer, use "
            "TimestampCollator."
        )
    check_timestamps(timestamps)
    return timestamps


def cached_length(cache: Any) -> int | Tensor:
    return 0 if cache is None else cache.get_seq_length()


def count_positions(inputs: dict[str, Any], tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's column in the whole sequence (1, length), and its place among the unpadded tokens."""
    length, mask = tokens.shape[1], inputs.get("attention_mask")
    columns = torch.arange(length, device=tokens.device)[None] + cached_length(inputs.get(CACHE))
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return columns, (mask.long().cumsum(-1) - 1).clamp(min=0)[:, -length:]
    return columns, columns


def first_position(decoder: Any) -> int:
    """RoBERTa and its kin count on from their padding index."""
    table = getattr(getattr(decoder, "embeddings", None), "position_embeddings", None)
    return 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]


def _embed(decoder: Any, inputs: dict[str, Any]) -> Tensor:
    input_ids, embeds = inputs.pop("input_ids", None), inputs.get("inputs_embeds")
    if (input_ids is None) == (embeds is None):
        raise ValueError("Give exactly one of `input_ids` and `inputs_embeds`.")
    if embeds is None:
        embeds = decoder.get_input_embeddings()(input_ids)
        if getattr(decoder, "hidden_size_per_layer_input", None):  # Gemma's per-layer embeddings need the token ids
            wanted = len(inspect.signature(decoder.get_per_layer_inputs).parameters)
            inputs["per_layer_inputs"] = decoder.get_per_layer_inputs(*(input_ids, embeds)[:wanted])
    return embeds


def _take_columns(config: Any, training: bool, inputs: dict[str, Any], embeds: Tensor) -> list[Tensor]:
    """The `COLUMNS`, checked. In a model that relates events to each other, they cover the cached tokens too."""
    given, (rows, length) = {name: inputs.pop(name, None) for name in COLUMNS}, embeds.shape[:2]
    shape = rows, length + (int(cached_length(inputs.get(CACHE))) if config.relates_events else 0)
    given["timestamps"] = require_timestamps(given["timestamps"]) if config.uses_time else None
    if training and config.num_sources and not config.uses_time and given["source_ids"] is None:
        # With no missing `timestamps` to give it away, a trainer that dropped our columns would go unnoticed.
        raise ValueError(
            "This model has sources, but a training batch has no `source_ids`. Use TimestampCollator. TRL also needs "
            'remove_unused_columns=False and dataset_kwargs={"skip_prepare_dataset": True}.'
        )
    if config.unordered and given["event_ids"] is None:
        raise ValueError("This model is unordered, but the call has no `event_ids`. The processor gives them.")
    for name, tensor in given.items():
        if tensor is not None and tensor.shape != shape:
            tokens = "tokens" if shape[1] == length else "cached and new tokens together"
            raise ValueError(f"`{name}` has shape {tuple(tensor.shape)}, but the {tokens} have shape {shape}.")
    return [
        torch.full((), COLUMNS[name], device=embeds.device).expand(shape)
        if tensor is None
        else tensor.to(embeds.device)
        for name, tensor in given.items()
    ]


def _check_length(decoder: Any, positions: Tensor, length: int) -> None:
    """Refuses positions that a backbone without RoPE has no embedding for."""
    limit = getattr(decoder.config, "max_position_embeddings", None) or 0
    if (
        0 < limit < length + first_position(decoder) and int(positions.max()) >= limit
    ):  # the length is known without waiting for the device
        raise ValueError(
            f"{decoder.config.model_type} has only {limit:,} positions, and the text has outgrown them. Shorten the "
            "prompt, or ask for fewer new tokens."
        )


def _place(decoder: Any, inputs: dict[str, Any], embeds: Tensor, events: Tensor | None) -> tuple[Tensor, Tensor]:
    """The new tokens' positions, and which of the tokens that `events` covers open an example."""
    config, (rows, length) = decoder.time_channel.config, embeds.shape[:2]
    columns, unpadded = count_positions(inputs, embeds)
    positions = inputs.get("position_ids")
    if positions is None:
        # RoPE is relative, so left padding does not matter to it; a table of absolute positions must skip the padding.
        positions = columns
        if not config.rope_pairs and "position_ids" in inspect.signature(decoder.forward).parameters:
            inputs["position_ids"] = unpadded.expand(rows, length) + first_position(decoder)
    starts = (positions == 0) | (unpadded == 0)
    if events is None or not config.relates_events:
        return positions, starts

    mask = inputs.get("attention_mask")
    real = mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else torch.ones_like(events, dtype=torch.bool)
    starts = torch.cat([real.cumsum(-1)[:, :-length] <= 1, starts.expand(rows, length)], dim=-1)
    if config.unordered:
        check_reach(decoder, inputs.get(CACHE), events.shape[1])
        if mask is not None and getattr(mask, "ndim", None) != 2:
            raise ValueError("An unordered model builds its own mask, from an `attention_mask` of two dimensions.")
        positions, reads = arrange(events, starts, real, length)
        inputs["position_ids"] = positions + first_position(decoder)
        inputs["attention_mask"] = ~reads[:, None] * embeds.new_tensor(torch.finfo(embeds.dtype).min)
    return positions, starts


def _read_times(decoder: Any, inputs: dict[str, Any], embeds: Tensor) -> tuple[Timing, Tensor]:
    """Takes the `COLUMNS` out of `inputs`. Returns what the channel makes of them, and the tokens' positions."""
    channel = decoder.time_channel  # looked up on each call, because PEFT replaces it
    if getattr(channel, "active_adapters", None) == []:
        raise ValueError('The active adapter lacks the time channel. Give it modules_to_save=["time_channel"].')
    config = channel.config
    timestamps, source_ids, events = _take_columns(config, decoder.training, inputs, embeds)
    positions, starts = _place(decoder, inputs, embeds, events)
    elapsed = elapsed_us(timestamps, starts, config.unordered) if config.generator else None
    timestamps, source_ids, starts = (column[:, -embeds.shape[1] :] for column in (timestamps, source_ids, starts))
    if inputs.get("labels") is not None:  # padding or another example precedes a first token, and cannot predict it
        inputs["labels"] = inputs["labels"].masked_fill(starts.to(inputs["labels"].device), -100)
    return channel(timestamps, source_ids, starts, elapsed), positions


def hold(decoder: Any, columns: dict[str, Tensor], like: Tensor) -> Timing:
    """The timing (batch, 1, ...) of each row's last time and source, which serves every token generated after them."""
    last = {name: columns[name][:, -1:].to(like.device) for name in columns}
    timestamps, source_ids = (
        last.get(name, like.new_full((len(like), 1), COLUMNS[name], dtype=torch.int64))
        for name in ("timestamps", "source_ids")
    )
    timing = decoder.time_channel(timestamps, source_ids, torch.zeros_like(timestamps, dtype=torch.bool))
    return timing._replace(usage=timing.usage and timing.usage.multiplied())


def inject(decoder: Any, inputs: dict[str, Any], timing: Timing | None = None) -> tuple[dict[str, Any], Usage | None]:
    """Replaces `input_ids` and the `COLUMNS` with `inputs_embeds`, the turned RoPE and the keys' bias.

    Also returns what the lexicon adds to the logits. A `timing` from `hold` takes the place of the `COLUMNS`.
    """
    config, inputs = decoder.time_channel.config, dict(inputs)
    embeds = _embed(decoder, inputs)
    if timing is None:
        timing, positions = _read_times(decoder, inputs, embeds)
    elif (positions := inputs.get("position_ids")) is None:  # type: ignore[assignment]
        positions = _place(decoder, inputs, embeds, None)[0]
    if not config.rope_pairs and isinstance(cached := cached_length(inputs.get(CACHE)), int):
        _check_length(decoder, inputs.get("position_ids", positions), cached + embeds.shape[1])

    if timing.before is not None:
        embeds = (embeds + timing.before.to(embeds.device)).to(embeds.dtype)
    inputs["inputs_embeds"] = embeds
    if config.output_size:
        inputs[OUTPUT_KEYWORD] = timing.after
    if config.turns_rope:
        ropes = {kind: own_rope(decoder, kind, positions) for kind in layer_types(decoder)}
        inputs[KEYWORD] = {
            kind: turn(rope, timing.offset(positions, theta), config.rope_layout)
            for kind, (rope, theta) in ropes.items()
        }
    if timing.bias is not None:
        if decoder.config._attn_implementation != ATTENTION:
            use_key_bias(decoder)  # someone has set it again since the model was built
        inputs[BIAS_KEYWORD] = timing.bias
    return inputs, timing.usage


def inject_before_decoder(decoder: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict] | None:
    """The decoder's pre-hook, for callers such as TRL that bypass the wrapper's forward."""
    input_ids = args[0] if args else kwargs.get("input_ids")
    if input_ids is None and "timestamps" not in kwargs:
        return None  # the wrapper has done it
    named = dict(zip(inspect.signature(decoder.forward).parameters, args, strict=False))
    return (), inject(decoder, named | kwargs)[0]


def shift_after_decoder(decoder: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> Any:
    """The decoder's forward hook. From here a time moves the logits directly, which is learned in far fewer steps."""
    if OUTPUT_KEYWORD not in kwargs:
        raise ValueError(f"No `timestamps` reached this {type(decoder).__name__}, so time would have no effect.")
    if kwargs[OUTPUT_KEYWORD] is None:
        return output
    hidden = (output[0] + kwargs[OUTPUT_KEYWORD].to(output[0].device)).to(output[0].dtype)
    if isinstance(output, tuple):
        return (hidden, *output[1:])
    output["last_hidden_state"] = hidden
    return output
