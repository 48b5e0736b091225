"""One wrapper that gives any causal language model a time channel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationMixin
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutput

from .channel import Timing
from .configuration_timestamp import TimestampConfig
from .fused_head import keep_lexicon
from .injection import CACHE, COLUMNS, cached_length, hold, inject, require_timestamps
from .lexicon import Usage
from .wrapper import BackboneWrapper


class TimestampForCausalLM(BackboneWrapper, GenerationMixin):
    """A causal LM whose `forward` and `generate` also take `timestamps` and `source_ids`."""

    backbone_class, task = AutoModelForCausalLM, "text-generation"

    def __init__(self, config: TimestampConfig, language_model: Any = None) -> None:
        super().__init__(config, language_model)
        if language_model is not None:
            self.generation_config = language_model.generation_config
        pipeline = {"impl": "pipeline_timestamp.TimestampPipeline", "pt": ["AutoModelForCausalLM"]}
        config.custom_pipelines = {self.task: pipeline}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, keep_lexicon(value) if name == "forward" else value)

    def _get_candidate_generator(self, *args: Any, **kwargs: Any) -> Any:
        generator = super()._get_candidate_generator(*args, **kwargs)
        if hasattr(generator, "assistant_kwargs") and not hasattr(generator.assistant_model, "time_channel"):
            for name in (*COLUMNS, "held_timings"):  # a plain assistant only drafts, and this model checks with time
                generator.assistant_kwargs.pop(name, None)
        return generator

    def _supports_default_dynamic_cache(self) -> bool:
        return self.language_model._supports_default_dynamic_cache()

    def _supports_logits_to_keep(self) -> bool:
        return self.language_model._supports_logits_to_keep()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        timestamps: Tensor | None = None,
        source_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor | None = None,
        past_key_values: Any = None,
        event_ids: Tensor | None = None,
        head_loss: Callable[..., Tensor] | None = None,
        timing: Timing | None = None,
        **kwargs: Any,
    ) -> Any:
        """The backbone's forward, with time.

        Args:
            timestamps: int64 microseconds since 1970 (batch, length). Required unless the mode is `ordinal`.
            source_ids: int64 (batch, length). Without them, every source is "unknown".
            event_ids: The processor's, for an unordered model. In that, and with a generator, all three of these also
                cover the tokens in the cache.
            past_key_values: The older name of `cache`.
            head_loss: Gives the loss from the last hidden states, the head's weight and bias, and the labels. No
                logits are then built. It needs `config.plain_head`.
            timing: What `generate` has worked out once for all the new tokens, in place of their times and sources.
        """
        cache = past_key_values if cache is None else cache
        if use_cache is None and cache is None and (self.training or labels is not None):
            use_cache = False  # with a cache, attention would cross between packed examples
        inputs = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            "timestamps": timestamps,
            "source_ids": source_ids,
            "event_ids": event_ids,
            "inputs_embeds": inputs_embeds,
            "labels": labels,
            CACHE: cache,
            "use_cache": use_cache,
            "logits_to_keep": logits_to_keep,
        }
        inputs = {name: value for name, value in inputs.items() if value is not None}
        inputs, usage = inject(self.base_model, inputs | kwargs, timing)
        if head_loss is not None:
            labels, head = inputs.pop("labels"), self.get_output_embeddings()
            parts = self.base_model(**inputs)[0], head.weight
            return CausalLMOutput(loss=head_loss(*(usage.widen(*parts) if usage else parts), head.bias, labels))
        return self.language_model(**inputs) if usage is None else self._with_lexicon(inputs, usage)

    def _with_lexicon(self, inputs: dict[str, Any], usage: Usage) -> Any:
        labels, as_dict = inputs.pop("labels", None), inputs.pop("return_dict", None) is not False
        output = self.language_model(**inputs, return_dict=True)
        logits = output["logits"] = usage.add_to(output.logits, inputs.get("logits_to_keep"))
        if labels is not None:
            options = {name: inputs[name] for name in ("num_items_in_batch", "shift_labels") if name in inputs}
            loss = ForCausalLMLoss(logits, labels, logits.shape[-1], **options)
            if output.get("aux_loss") is not None:  # of a mixture of experts
                loss = loss + self.config.get_text_config().router_aux_loss_coef * output.aux_loss.to(loss.device)
            output = type(output)(**{**output, "loss": loss})
        return output if as_dict else output.to_tuple()

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """New tokens take the last time and source of their row, or their own if the tensors outrun the prompt."""
        if self.config.uses_time:
            require_timestamps(kwargs.get("timestamps"))
        mask = kwargs.get("attention_mask")
        if mask is not None and mask.ndim == 2 and not mask[:, -1].all():
            raise ValueError('generate would continue after the padding. Call the processor with padding_side="left".')
        if "held_timings" not in kwargs:  # or this model is drafting for another, which has checked them
            kwargs |= self._columns_from_the_start(args[0] if args else None, kwargs)
        return super().generate(*args, **kwargs | {"held_timings": {}})  # this call's own, by the number of rows

    def _columns_from_the_start(self, inputs: Tensor | None, kwargs: dict[str, Any]) -> dict[str, Tensor]:
        """The `COLUMNS` of a call to `generate`, with room on the left where they leave out the cached tokens."""
        given = [kwargs.get(name) for name in ("attention_mask", "inputs_embeds", "input_ids", "inputs")] + [inputs]
        length = max((tensor.shape[1] for tensor in given if tensor is not None), default=0)
        cached = int(cached_length(kwargs.get("cache", kwargs.get("past_key_values"))))
        if not cached:
            return {}
        columns = {}
        for name, filler in COLUMNS.items():
            column = kwargs.get(name)
            if column is None or column.shape[1] >= length:
                continue
            if self.config.relates_events:
                raise ValueError(f"This model relates events to each other, so `{name}` must cover the cached tokens.")
            if column.shape[1] not in (1, length - cached):
                raise ValueError(
                    f"`{name}` has {column.shape[1]} columns, but the prompt has {length} tokens, of which {cached} "
                    "are cached. Give a column for each token, or for each token that is not cached."
                )
            columns[name] = torch.nn.functional.pad(column, (cached, 0), value=filler)
        return columns

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        inputs_embeds: Tensor | None = None,
        held_timings: dict[int, Timing] | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        given = {name: tensor for name in COLUMNS if (tensor := kwargs.pop(name, None)) is not None}
        inputs = self.language_model.prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)
        tokens = inputs["input_ids"] if inputs.get("inputs_embeds") is None else inputs["inputs_embeds"]
        # At least this many tokens are cached. It is read from shapes, since the cache's own count may be on a device.
        earlier = input_ids.shape[1] - tokens.shape[1]
        if inputs_embeds is not None:
            earlier = max(earlier, inputs_embeds.shape[1]) if tokens.ndim == 2 else 0
        beyond = inputs.get(CACHE) is not None and earlier >= max([1, *(part.shape[1] for part in given.values())])
        if beyond and held_timings is not None and not self.config.relates_events:
            if len(tokens) not in held_timings:
                held_timings[len(tokens)] = hold(self.base_model, given, tokens)
            return inputs | {"timing": held_timings[len(tokens)]}
        # Counting from the cache is right for chunked prefill and assisted decoding too, where "the last n" is not.
        columns = torch.arange(tokens.shape[1], device=tokens.device) + cached_length(inputs.get(CACHE))
        if self.config.relates_events:
            columns = torch.arange(int(cached_length(inputs.get(CACHE))) + len(columns), device=tokens.device)
        for name, tensor in given.items():
            inputs[name] = tensor.to(tokens.device)[:, columns.clamp(max=tensor.shape[1] - 1)]
        return inputs


TimestampForCausalLM.register_for_auto_class("AutoModelForCausalLM")
