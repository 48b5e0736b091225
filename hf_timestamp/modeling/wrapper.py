"""Attaches a time channel to a backbone's decoder, whatever head sits on it."""

from typing import Any

from .channel import TimeChannel, TimestampPreTrainedModel
from .configuration_timestamp import LEARNED_ROTATION_MODES, ROTATION_MODES, TimestampConfig
from .injection import inject_before_decoder, shift_after_decoder
from .rotary import hook_layers


def attach(decoder: Any, config: TimestampConfig) -> None:
    """Gives a decoder its time channel, and the hooks that apply it."""
    decoder.time_channel = TimeChannel(config)
    decoder.register_forward_pre_hook(inject_before_decoder, with_kwargs=True)
    if config.output_size and decoder.time_channel.projection is not None:
        decoder.register_forward_hook(shift_after_decoder, with_kwargs=True)
    if config.mode in ROTATION_MODES:
        hook_layers(decoder)


class TimestampWrapper(TimestampPreTrainedModel):
    """What our models of text share. `base_model` is the backbone's decoder, with the time channel attached."""

    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True
    _keep_in_fp32_modules_strict = ["time_channel"]
    _no_split_modules = ["TimeChannel"]

    @property
    def time_channel(self) -> TimeChannel:
        """The module that holds every added parameter."""
        return self.base_model.time_channel

    def initialize_weights(self) -> None:
        # The backbone goes first: under our "custom code" flag, its modules without direct parameters are skipped.
        getattr(self, self.base_model_prefix).initialize_weights()
        super().initialize_weights()
        # Weights mapped from a file lie unaligned, where BLAS rounds differently, and a backbone magnifies that.
        for parameter in self.time_channel.parameters():
            parameter.data = parameter.data.clone()

    def activation_checkpointing_enable(self, activation_checkpointing_kwargs: Any = None, *a: Any, **k: Any) -> None:
        if (activation_checkpointing_kwargs or {}).get("use_reentrant") and self.config.mode in LEARNED_ROTATION_MODES:
            raise ValueError("Reentrant checkpointing cannot train learned angles. Pass use_reentrant=False.")
        super().activation_checkpointing_enable(activation_checkpointing_kwargs, *a, **k)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        # The Trainer resumes by load_state_dict, and would skip any weight saved under its family's legacy name.
        super().save_pretrained(*args, **{"save_original_format": False, **kwargs})
