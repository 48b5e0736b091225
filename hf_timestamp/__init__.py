"""Give any Hugging Face language model a sense of when a text was written, and by whom."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from .analysis.dating import attribute_text as attribute_text
    from .analysis.dating import calibrate_dating as calibrate_dating
    from .analysis.dating import date_text as date_text
    from .analysis.dating import phrase_history as phrase_history
    from .analysis.discourse import consensus_at as consensus_at
    from .analysis.receipt import source_receipt as source_receipt
    from .analysis.spectrum import inspect_model as inspect_model
    from .analysis.track import track_record as track_record
    from .analysis.wording import count_wording as count_wording
    from .data.collator import TimestampCollator as TimestampCollator
    from .data.collator import TimestampPaddingCollator as TimestampPaddingCollator
    from .data.corpus import load_corpus as load_corpus
    from .data.splits import split_corpus as split_corpus
    from .data.timelines import TimelineDataset as TimelineDataset
    from .modeling import ForecastTransformer as ForecastTransformer
    from .modeling import TimestampConfig as TimestampConfig
    from .modeling import TimestampForCausalLM as TimestampForCausalLM
    from .modeling import TimestampForEventLabels as TimestampForEventLabels
    from .modeling import TimestampForMaskedLM as TimestampForMaskedLM
    from .modeling import TimestampForSequenceClassification as TimestampForSequenceClassification
    from .modeling import TimestampModel as TimestampModel
    from .modeling import TimestampProcessor as TimestampProcessor
    from .modeling import TrustTransformer as TrustTransformer
    from .modeling.clock import UNKNOWN_TIME as UNKNOWN_TIME
    from .modeling.pipeline_timestamp import TimestampPipeline as TimestampPipeline
    from .series.forecast import forecast as forecast
    from .series.trust import combine_sources as combine_sources
    from .series.trust import source_weights as source_weights
    from .training.conversion import add_timestamps as add_timestamps
    from .training.evaluation import evaluate as evaluate
    from .training.growth import extend_timestamps as extend_timestamps
    from .training.periods import find_periods as find_periods
    from .training.publishing import push_checkpoint as push_checkpoint
    from .training.series import fit_forecaster as fit_forecaster
    from .training.series import fit_trust as fit_trust
    from .training.sharding import shard_time_channel as shard_time_channel
    from .training.trained_times import trained_spans as trained_spans
    from .training.trainer import TimestampTrainer as TimestampTrainer

# Imported on first use, so that `hf-timestamp --help` does not wait for torch.
_MODULES = {
    "attribute_text": "analysis.dating",
    "calibrate_dating": "analysis.dating",
    "date_text": "analysis.dating",
    "phrase_history": "analysis.dating",
    "consensus_at": "analysis.discourse",
    "source_receipt": "analysis.receipt",
    "inspect_model": "analysis.spectrum",
    "track_record": "analysis.track",
    "count_wording": "analysis.wording",
    "TimestampCollator": "data.collator",
    "load_corpus": "data.corpus",
    "split_corpus": "data.splits",
    "TimelineDataset": "data.timelines",
    "TimestampConfig": "modeling",
    "TimestampForCausalLM": "modeling",
    "TimestampForEventLabels": "modeling",
    "TimestampProcessor": "modeling",
    "UNKNOWN_TIME": "modeling.clock",
    "add_timestamps": "training.conversion",
    "evaluate": "training.evaluation",
    "TimestampTrainer": "training.trainer",
    "ForecastTransformer": "modeling",
    "TrustTransformer": "modeling",
    "forecast": "series.forecast",
    "combine_sources": "series.trust",
    "source_weights": "series.trust",
    "fit_forecaster": "training.series",
    "fit_trust": "training.series",
    "find_periods": "training.periods",
    "TimestampPaddingCollator": "data.collator",
    "TimestampForMaskedLM": "modeling",
    "TimestampForSequenceClassification": "modeling",
    "TimestampModel": "modeling",
    "TimestampPipeline": "modeling.pipeline_timestamp",
    "extend_timestamps": "training.growth",
    "push_checkpoint": "training.publishing",
    "shard_time_channel": "training.sharding",
    "trained_spans": "training.trained_times",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
