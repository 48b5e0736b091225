"""What several commands share."""

import logging
from argparse import Namespace
from typing import Any

import datasets
import pandas as pd

from ..data.columns import MissingColumnError
from ..data.corpus import load_corpus
from ..modeling import TimestampProcessor

logger = logging.getLogger(__name__)


def given(options: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def time_format(options: Namespace) -> dict[str, Any]:
    return given(options, "timezone", "date_order", "time_unit", "latest_year")


def read_corpus(options: Namespace, processor: TimestampProcessor | None = None) -> datasets.Dataset:
    """With a trained model's `processor`, what the flags leave open is read as its training file was."""
    time_defaults = None if processor is None else processor.time_defaults
    if processor is not None and processor.source_column is not None and options.source_column is None:
        try:
            return _read(options, processor.source_column, time_defaults)
        except MissingColumnError as error:
            if error.role != "source":
                raise
            logger.warning(f"The model's sources came from a column {processor.source_column!r}, which this lacks.")
    return _read(options, options.source_column, time_defaults)


def _read(options: Namespace, source: str | None, time_defaults: dict[str, Any] | None) -> datasets.Dataset:
    return load_corpus(
        options.data,
        text=options.text_column,
        time=options.time_column,
        source=source,
        stream=options.stream_column,
        labels=getattr(options, "label_columns", ()),
        outcome=getattr(options, "outcome_column", None),
        outcome_time=getattr(options, "outcome_time_column", None),
        encoding=options.encoding,
        split=options.data_split,
        config=options.data_config,
        time_defaults=time_defaults,
        **time_format(options),
    )


def print_scores(scores: dict[str, dict[str, float]]) -> None:
    if scores:
        names = {"loss": "true dates", "loss_shuffled_dates": "shuffled dates", "loss_time_unknown": "time unknown"}
        table = pd.DataFrame.from_dict(scores, orient="index").rename(columns=names, index={"heldout": "held-out"})
        print(f"\nLoss in nats per token (lower is better)\n{table.to_string(float_format='{:.4f}'.format)}")
