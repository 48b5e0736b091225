"""Give any Hugging Face language model a sense of when a text was written, and by whom."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .data.collator import TimestampCollator as TimestampCollator
    from .data.corpus import load_corpus as load_corpus
    from .data.splits import split_corpus as split_corpus
    from .data.timelines import TimelineDataset as TimelineDataset
    from .modeling import TimestampConfig as TimestampConfig
    from .modeling import TimestampForCausalLM as TimestampForCausalLM
    from .modeling import TimestampProcessor as TimestampProcessor
    from .modeling.clock import UNKNOWN_TIME as UNKNOWN_TIME
    from .training.conversion import add_timestamps as add_timestamps
    from .training.evaluation import evaluate as evaluate
    from .training.trainer import TimestampTrainer as TimestampTrainer

# Imported on first use, so that `hf-timestamp --help` does not wait for torch.
_MODULES = {
    "TimestampCollator": "data.collator",
    "load_corpus": "data.corpus",
    "split_corpus": "data.splits",
    "TimelineDataset": "data.timelines",
    "TimestampConfig": "modeling",
    "TimestampForCausalLM": "modeling",
    "TimestampProcessor": "modeling",
    "UNKNOWN_TIME": "modeling.clock",
    "add_timestamps": "training.conversion",
    "evaluate": "training.evaluation",
    "TimestampTrainer": "training.trainer",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
