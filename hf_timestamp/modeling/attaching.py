"""Attaches a time channel to a backbone's decoder, whatever head sits on it."""

from typing import Any

from .channel import TimeChannel
from .configuration_timestamp import BIAS_GENERATORS, TimestampConfig
from .injection import inject_before_decoder, shift_after_decoder
from .key_bias import use_key_bias
from .rotary import hook_layers


def find_decoder(backbone: Any) -> Any:
    """The stack of layers under the output head, if there is a head."""
    # The first guess fails where the output head is named "decoder", and the second where the prefix is wrong.
    guesses = (backbone.get_decoder(), backbone.base_model, *backbone.children())
    return next((g for g in guesses if hasattr(g, "get_input_embeddings") and g is not backbone), backbone)


def attach(decoder: Any, config: TimestampConfig) -> None:
    """Gives a decoder its time channel, and the hooks that apply it."""
    decoder.time_channel = TimeChannel(config)
    decoder.register_forward_pre_hook(inject_before_decoder, with_kwargs=True)
    if config.output_size:
        decoder.register_forward_hook(shift_after_decoder, with_kwargs=True)
    if config.turns_rope:
        hook_layers(decoder)
    if config.generator in BIAS_GENERATORS:
        use_key_bias(decoder)
