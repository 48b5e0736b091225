"""The code that is copied into every checkpoint.

These files import only the standard library, torch, transformers and what that requires, and each other by
`from .x import name`. This file is not copied: it lets the Auto classes use the installed code.
"""

from transformers import AutoConfig, AutoModel, AutoModelForTokenClassification, AutoProcessor

from .configuration_timestamp import TimestampConfig
from .modeling_events import TimestampForEventLabels
from .modeling_forecast import ForecastConfig, ForecastTransformer
from .modeling_heads import TimestampForMaskedLM, TimestampForSequenceClassification, TimestampModel
from .modeling_timestamp import TimestampForCausalLM
from .modeling_trust import TrustConfig, TrustTransformer
from .processing_timestamp import TimestampProcessor

_HEADS = (TimestampForCausalLM, TimestampForMaskedLM, TimestampForSequenceClassification, TimestampModel)
TASKS = {model.task: model for model in _HEADS}

for _model in _HEADS:
    _model.backbone_class.register(TimestampConfig, _model, exist_ok=True)
for _config in (TimestampConfig, ForecastConfig, TrustConfig):
    AutoConfig.register(_config.model_type, _config, exist_ok=True)
AutoModel.register(ForecastConfig, ForecastTransformer, exist_ok=True)
AutoModel.register(TrustConfig, TrustTransformer, exist_ok=True)
AutoModelForTokenClassification.register(TimestampConfig, TimestampForEventLabels, exist_ok=True)
AutoProcessor.register(TimestampConfig, TimestampProcessor, exist_ok=True)

__all__ = [
    "TimestampForEventLabels",
    "ForecastTransformer",
    "TrustTransformer",
    "TimestampConfig",
    "TimestampForCausalLM",
    "TimestampForMaskedLM",
    "TimestampForSequenceClassification",
    "TimestampModel",
    "TimestampProcessor",
]
