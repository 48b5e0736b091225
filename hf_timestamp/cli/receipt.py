"""`hf-timestamp trust --query`."""

from argparse import Namespace
from typing import Any

import datasets
import numpy as np
import pandas as pd

from ..analysis.attribution import source_receipt
from ..analysis.texts import one_line
from ..data.time_arguments import as_dates
from ..settings import RECEIPT_DATES
from ..training.output_folder import read_run
from .common import by_time, plots, print_json, print_table, records, show_time

SHOWN_SOURCES = 5
LEAST_RELIANCE = 0.01  # in nats


def _headline(sources: pd.DataFrame, scored: str) -> str:
    """It goes by what leaving a source out does. Attention also goes to whoever wrote last."""
    name, change = sources.left_out.idxmin(), sources.left_out.min()
    if change > -LEAST_RELIANCE:
        return f"The model relies on none of these sources: leaving any one out does not make the {scored} less likely."
    return f"The model relies most on {one_line(name)!r}: without that source, the {scored} loses {-change:.2f} nats."


def print_receipt(corpus: datasets.Dataset, options: Namespace, model: Any, processor: Any, **time_format: Any) -> None:
    others = options.dates
    if others is None:
        first, last = model.config.time_range_us
        others = as_dates(np.linspace(first, last, RECEIPT_DATES)) if model.config.reads_dates else ()
    if model.config.trained_context_length is None:  # in format 1, only the run's record has it
        run = read_run(options.checkpoint or options.model) or {}
        model.config.trained_context_length = run.get("context_length")
    found = source_receipt(
        model,
        processor,
        corpus,
        options.query,
        options.time,
        options.answer,
        other_times=others,
        context_length=options.context_length,
        **time_format,
    )
    if options.json:
        shares = {source: by_time(column) for source, column in found.by_date.items()}
        sources = records(found.sources.reset_index())
        print_json({"log_likelihood": found.log_likelihood, "sources": sources, "by_date": shares})
    else:
        scored = "query" if options.answer is None else "answer"
        print(_headline(found.sources, scored))
        top = found.sources.sort_values("left_out", kind="stable").head(SHOWN_SOURCES)
        table = top.assign(**{name: top[name].map("{:.1%}".format) for name in ("attention", "chance")})
        print_table(f"The sources that it would miss most: {len(top)} of {len(found.sources):,}", table, "+.3f")
        print(
            "Chance is the attention that those places draw, whoever writes there. left_out is the change, without "
            f"the source, in the {scored}'s log-likelihood of {found.log_likelihood:.3f}."
        )
        if len(table := found.by_date[top.index]):
            span = table.index.max() - table.index.min()
            table = pd.concat([table.rename(index=lambda time: show_time(time, span)), top[["chance"]].T])
            print_table("Their shares of the attention, by the query's date", table, ".1%")
    if options.plot:
        plots().plot_receipt(found, options.plot)
