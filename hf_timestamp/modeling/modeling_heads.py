"""The time channel under the other heads: a masked LM, a sequence classifier, and none."""

from typing import Any

from torch import Tensor, nn
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from .configuration_timestamp import BIAS_GENERATORS, TimestampConfig
from .injection import require_timestamps
from .wrapper import BackboneWrapper


class _WithOwnHead(BackboneWrapper):
    """The decoder's hook injects the time, since a classifier needs the token ids to find the padding."""

    accepts_loss_kwargs = False

    def __init__(self, config: TimestampConfig, backbone: Any = None) -> None:
        if config.unordered or config.generator in BIAS_GENERATORS:
            raise ValueError(f'For {self.task}, a model cannot be unordered, and its generator can only be "rotation".')
        config.plain_head, config.lexicon_size = False, 0  # these serve only to predict the next token
        super().__init__(config, backbone)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        timestamps: Tensor | None = None,
        source_ids: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """The backbone's forward, with `timestamps` and `source_ids` as in `TimestampForCausalLM`."""
        if self.config.uses_time:
            require_timestamps(timestamps)
        named = {"attention_mask": attention_mask, "position_ids": position_ids, "labels": labels}
        named = {name: value for name, value in named.items() if value is not None}
        pad_id = getattr(self.config.text_config, "pad_token_id", None)
        if input_ids is not None and attention_mask is not None and attention_mask.ndim == 2 and pad_id is not None:
            input_ids = input_ids.masked_fill(attention_mask == 0, pad_id)  # the tokenizer may pad with another token
        return self.backbone(input_ids=input_ids, timestamps=timestamps, source_ids=source_ids, **named, **kwargs)


class TimestampForMaskedLM(_WithOwnHead):
    backbone_class, task = AutoModelForMaskedLM, "fill-mask"


class TimestampForSequenceClassification(_WithOwnHead):
    backbone_class, task = AutoModelForSequenceClassification, "text-classification"

    def __init__(self, config: TimestampConfig, backbone: Any = None) -> None:
        inner = config.text_config
        source, target = (config, inner) if backbone is None else (inner, config)
        target.id2label, target.label2id, target.problem_type = source.id2label, source.label2id, source.problem_type
        if inner.pad_token_id is None and isinstance(inner.eos_token_id, int):
            inner.pad_token_id = inner.eos_token_id  # as the processor pads
        super().__init__(config, backbone)


class TimestampModel(_WithOwnHead):
    backbone_class, task = AutoModel, "feature-extraction"

    def _hold(self, backbone: Any) -> None:
        # Under the name that it has beneath a head, so that any of our checkpoints loads.
        self.language_model = nn.ModuleDict({backbone.base_model_prefix: backbone})

    @property
    def backbone(self) -> Any:
        return next(self.language_model.children())

    @property
    def base_model(self) -> Any:
        return self.backbone


for _model in (TimestampForMaskedLM, TimestampForSequenceClassification, TimestampModel):
    _model.register_for_auto_class(_model.backbone_class)
