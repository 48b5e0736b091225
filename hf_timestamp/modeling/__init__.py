"""The code that is copied into every checkpoint.

These files import only the standard library, torch, transformers and what that requires, and each other by
`from .x import name`. This file is not copied: it lets the Auto classes use the installed code.
"""

from transformers import AutoConfig, AutoModel, AutoModelForTokenClassification, AutoProcessor

from .configuration_timestamp import TimestampConfig
from .modeling_heads import (
    TimestampForEventLabels,
    TimestampForMaskedLM,
    TimestampForSequenceClassification,
    TimestampModel,
)
from .modeling_series import ForecastConfig, ForecastTransformer, TrustConfig, TrustTransformer
from .modeling_timestamp import TimestampForCausalLM
from .processing_timestamp import TimestampProcessor

MODEL_FOR_TASK = {
    model_class.task: model_class
    for model_class in (TimestampForCausalLM, TimestampForMaskedLM, TimestampForSequenceClassification, TimestampModel)
}

for _config_class in (TimestampConfig, ForecastConfig, TrustConfig):
    AutoConfig.register(_config_class.model_type, _config_class, exist_ok=True)
for _model_class in MODEL_FOR_TASK.values():
    _model_class.backbone_class.register(TimestampConfig, _model_class, exist_ok=True)
AutoModelForTokenClassification.register(TimestampConfig, TimestampForEventLabels, exist_ok=True)
AutoModel.register(ForecastConfig, ForecastTransformer, exist_ok=True)
AutoModel.register(TrustConfig, TrustTransformer, exist_ok=True)
AutoProcessor.register(TimestampConfig, TimestampProcessor, exist_ok=True)
