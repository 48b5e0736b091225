"""What several commands share."""

from argparse import Namespace
from typing import Any

import datasets
import pandas as pd

from ..data.corpus import load_corpus


def given(options: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def time_format(options: Namespace) -> dict[str, Any]:
    return given(options, "timezone", "date_order", "time_unit", "latest_year")


def read_corpus(options: Namespace) -> datasets.Dataset:
    return load_corpus(
        options.data,
        text=options.text_column,
        time=options.time_column,
        source=options.source_column,
        stream=options.stream_column,
        labels=getattr(options, "label_columns", ()),
        outcome=getattr(options, "outcome_column", None),
        outcome_time=getattr(options, "outcome_time_column", None),
        encoding=options.encoding,
        split=options.data_split,
        config=options.data_config,
        **time_format(options),
    )


def print_scores(scores: dict[str, dict[str, float]]) -> None:
    if scores:
        names = {"loss": "true dates", "loss_shuffled_dates": "shuffled dates", "loss_time_unknown": "time unknown"}
        table = pd.DataFrame.from_dict(scores, orient="index").rename(columns=names, index={"heldout": "held-out"})
        print(f"\nLoss in nats per token (lower is better)\n{table.to_string(float_format='{:.4f}'.format)}")
