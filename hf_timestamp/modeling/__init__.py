"""The code that is copied into every checkpoint.

These files import only the standard library, torch, transformers and NumPy, and each other by `from .x import name`.
This file is not copied: it lets the Auto classes use the installed code.
"""

from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor

from .configuration_timestamp import TimestampConfig
from .modeling_timestamp import TimestampForCausalLM
from .processing_timestamp import TimestampProcessor

AutoConfig.register(TimestampConfig.model_type, TimestampConfig, exist_ok=True)
AutoModelForCausalLM.register(TimestampConfig, TimestampForCausalLM, exist_ok=True)
AutoProcessor.register(TimestampConfig, TimestampProcessor, exist_ok=True)

__all__ = ["TimestampConfig", "TimestampForCausalLM", "TimestampProcessor"]
