"""Conversion's check of itself. Most ways in which a backbone can drop time are silent, so each one is tried."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from ..modeling import TimestampConfig
from ..modeling.configuration_timestamp import EMBEDDING_MODES, ROTATION_MODES
from ..modeling.unordered import QUERY, SHARED
from .measuring import sample_ids

LENGTH, PROMPT = 8, 5


@contextmanager
def perturbed(module: nn.Module | None, size: float = 0.05) -> Iterator[None]:
    """Moves the weights off their zero start, which would hide every fault, and then puts them back."""
    parameters = [] if module is None else list(module.parameters())
    saved, generator = [parameter.detach().clone() for parameter in parameters], torch.Generator().manual_seed(0)
    try:
        for parameter in parameters:
            parameter.data += size * torch.randn(parameter.shape, generator=generator).to(parameter)
        yield
    finally:
        for parameter, value in zip(parameters, saved, strict=True):
            parameter.data.copy_(value)


def _distance(logits: Tensor, others: Tensor) -> float:
    if logits.ndim == 2:  # a classifier's, which may be a single number
        return (logits.float() - others.float()).abs().max().item()
    return (logits.float().log_softmax(-1) - others.float().log_softmax(-1)).std().item()


class Probe:
    """A few dated tokens, and what the backbone made of them before it was wrapped."""

    @torch.no_grad()
    def __init__(self, backbone: Any, config: TimestampConfig) -> None:
        device = backbone.device
        self.ids = sample_ids(backbone, LENGTH)
        span_us = config.range_us if config.range_us > 1 else round(config.generator_seconds[1] * 1e6)
        steps = torch.arange(1, LENGTH + 1).clamp(max=LENGTH - 1)  # the last token will inherit its time
        self.times = (config.origin_us + span_us // 11 * steps)[None].to(device)
        self.events = {"event_ids": torch.full_like(self.ids, QUERY)} if config.unordered else {}
        self.logits = backbone(input_ids=self.ids)[0].float()
        # Of the logits' spread: well above rounding, and well below the effect of a misplaced time.
        spread = self.logits.abs().max() if self.logits.ndim == 2 else self.logits.std()
        self.rounding = self.tolerance = (2e-3 if backbone.dtype == torch.float32 else 0.25) * spread.item()

    def _close(self, found: Tensor, expected: Tensor) -> bool:
        return _distance(found, expected) <= self.tolerance

    @torch.no_grad()
    def check(self, model: Any) -> bool:
        """Refuses a backbone on which the wrapper would be wrong. Returns whether examples can share a row."""
        config = model.config
        try:
            fault = self._fault(model)
        except Exception as error:
            fault = f"a trial run failed with {type(error).__name__}: {error}".rstrip(".")
        if fault:
            advice = ' Try mode="embedding".' if config.mode in ROTATION_MODES else ""
            wish = f'the mode "{config.mode}"' + f' with the generator "{config.generator}"' * bool(config.generator)
            wish += ", unordered" * config.unordered
            raise ValueError(f"{config.text_config.model_type} cannot take {wish}: {fault}.{advice}")
        with perturbed(model.time_channel):
            return model.can_generate() and self._packs(model)

    def _fault(self, model: Any) -> str | None:
        channel, first = model.time_channel, self.times[:, :1].expand(-1, LENGTH)

        def run(times: Tensor) -> Tensor:
            return model(input_ids=self.ids, timestamps=times, **self.events)[0]

        if model.config.mode != "fixed_rotation" and not self._close(run(self.times), self.logits):
            return "conversion would change its predictions"
        parts = [channel.projection] * (model.config.mode in EMBEDDING_MODES)
        for part in parts + [channel.angles] * (model.config.mode in ROTATION_MODES):
            with perturbed(part):
                if torch.equal(run(first), run(first + model.config.range_us // 2 + 1)):
                    return "time would have no effect"
        with perturbed(channel.generator):
            if channel.generator is not None and _distance(run(first), run(self.times)) <= 1e-6:
                return "elapsed time would have no effect"
        if not model.can_generate():
            return None
        with perturbed(channel):
            whole = run(self.times)
            # Random angles can make a backbone magnify its rounding, but then a misplaced time shows all the more.
            self.tolerance = max(self.tolerance, 0.1 * _distance(run(self.times.flip(1)), whole))
            if not self._close(self._decoded(model), whole[:, PROMPT - 1 :]):
                return "cached generation would differ from a full pass"
            if model.config.unordered and not self._ignores_order(model):
                return "the order of the events would matter"
        return None

    def _ignores_order(self, model: Any) -> bool:
        events = self.ids.new_tensor([[SHARED, 1, 1, 2, 2, 2, QUERY, QUERY]])

        def query(order: list[int]) -> Tensor:
            inputs = {"input_ids": self.ids, "timestamps": self.times, "event_ids": events}
            return model(**{name: values[:, order] for name, values in inputs.items()}).logits[:, -2:].float()

        one, other = query([0, 1, 2, 3, 4, 5, 6, 7]), query([0, 3, 4, 5, 1, 2, 6, 7])
        return _distance(one, other) <= self.rounding

    def _decoded(self, model: Any) -> Tensor:
        """The logits of `generate`, made to choose the probe's own tokens."""

        def force(ids: Tensor, scores: Tensor) -> Tensor:
            return torch.zeros_like(scores).index_fill(1, self.ids[0, ids.shape[1] % LENGTH], 1.0)

        own, model.generation_config = model.generation_config, GenerationConfig()
        try:
            output = model.generate(
                input_ids=self.ids[:, :PROMPT],
                timestamps=self.times[:, :-1],
                **self.events,
                logits_processor=[force],
                max_new_tokens=LENGTH - PROMPT + 1,
                output_logits=True,
                return_dict_in_generate=True,
            )
        finally:
            model.generation_config = own
        return torch.stack(output.logits, dim=1)

    def _packs(self, model: Any) -> bool:
        positions = torch.arange(LENGTH, device=self.ids.device).repeat(2)[None]

        def after(neighbour: Tensor) -> Tensor:
            ids, times = torch.cat([neighbour, self.ids], dim=1), self.times.repeat(1, 2)
            events = {name: values.repeat(1, 2) for name, values in self.events.items()}
            return model(input_ids=ids, timestamps=times, position_ids=positions, use_cache=False, **events).logits[
                :, LENGTH:
            ]

        try:
            packed, alone = after(self.ids + 1), model(input_ids=self.ids, timestamps=self.times, **self.events).logits
            # The same shapes round the same way, so this comparison can be far stricter than the one with `alone`.
            return torch.allclose(packed, after(self.ids + 2), rtol=1e-5, atol=1e-6) and self._close(packed, alone)
        except (TypeError, ValueError, RuntimeError):  # it takes no position_ids
            return False
