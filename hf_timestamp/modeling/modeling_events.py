"""A head that predicts several yes-or-no labels for each event of a timeline."""

import copy
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.modeling_outputs import TokenClassifierOutput

from .attaching import attach, find_decoder
from .configuration_timestamp import TimestampConfig
from .injection import inject
from .layers import Dense, reset_module
from .lexicon import Lexicon
from .modeling_timestamp import TimestampForCausalLM
from .wrapper import TimestampWrapper


class TimestampForEventLabels(TimestampWrapper):
    """Gives a logit for each label at every token. An event's own logits are those at its last token."""

    base_model_prefix, task = "decoder", "token-classification"

    def __init__(self, config: TimestampConfig, decoder: Any = None) -> None:
        super().__init__(config)
        if decoder is None:
            decoder = find_decoder(AutoModelForCausalLM.from_config(config.text_config))
            attach(decoder, config)
        self.decoder = decoder
        self.label_head = Dense(
            config.output_size or config.get_text_config().hidden_size, config.num_labels, bound=0.0
        )
        self.post_init()

    @classmethod
    def from_language_model(cls, model: TimestampForCausalLM, labels: Sequence[str]) -> Self:
        """Puts a new head on a converted model's decoder. The two models then share their weights."""
        decoder = copy.deepcopy(model.base_model, {id(weight): weight for weight in model.parameters()})
        config = copy.copy(model.config)
        config.id2label, config.label2id = dict(enumerate(labels)), {name: n for n, name in enumerate(labels)}
        # The labels take the place of the tokens in the lexicon, which then follows each label's rate through time.
        config.plain_head, config.lexicon_size = False, len(labels) * config.can_have_lexicon
        decoder.time_channel.lexicon = (
            Lexicon(config).apply(reset_module).to(model.device) if config.lexicon_size else None
        )
        labeller = cls(config, decoder)
        labeller.processor = model.processor
        labeller.label_head.to(model.device, model.dtype)
        return labeller.train(model.training)

    def _init_weights(self, module: nn.Module) -> None:
        reset_module(module)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        timestamps: Tensor | None = None,
        source_ids: Tensor | None = None,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        event_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> TokenClassifierOutput:
        """`labels` is (batch, length, labels): 1 or 0 at each event's last token, and -100 elsewhere."""
        inputs: dict[str, Any] = {
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "position_ids": position_ids,
        }
        inputs = {name: value for name, value in inputs.items() if value is not None}
        inputs |= {
            "timestamps": timestamps,
            "source_ids": source_ids,
            "event_ids": event_ids,
            **kwargs,
            "use_cache": False,
        }
        inputs, usage = inject(self.decoder, inputs)
        logits = self.label_head(self.decoder(**inputs)[0])
        logits = logits if usage is None else usage.add_to(logits)
        if labels is None:
            return TokenClassifierOutput(logits=logits)
        scored = labels != -100
        total = nn.functional.binary_cross_entropy_with_logits(
            logits.float(), (labels == 1).float(), scored.float(), reduction="sum"
        )
        count = (
            scored.sum() if num_items_in_batch is None else scored.new_zeros((), dtype=total.dtype) + num_items_in_batch
        )
        return TokenClassifierOutput(loss=total / count.clamp(min=1), logits=logits)


TimestampForEventLabels.register_for_auto_class("AutoModelForTokenClassification")
