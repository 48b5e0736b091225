"""`hf-timestamp trust`."""

from argparse import Namespace
from typing import Any

import datasets
import numpy as np
import pandas as pd

from ..analysis.attribution import source_receipt
from ..analysis.consensus import consensus_at, track_record
from ..analysis.passages import one_line
from ..data.time_arguments import as_dates
from ..settings import RECEIPT_DATES
from ..training.checkpoints import load_for_inference, saved_processor
from .common import by_time, load_settings, plots, print_json, print_table, read_corpus, records, show_time, time_format

SHOWN_SOURCES = 10


def _receipt(corpus: datasets.Dataset, options: Namespace, model: Any, processor: Any, **time_format: Any) -> None:
    others = options.dates
    if others is None:
        first, last = model.config.time_range_us
        others = as_dates(np.linspace(first, last, RECEIPT_DATES)) if model.config.reads_dates else ()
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
        print(f"The log-likelihood of the {scored}: {found.log_likelihood:.3f}")
        table = found.sources.assign(attention=found.sources.attention.map("{:.1%}".format))
        print_table("Each source's share of the attention, and the change in nats without it", table, "+.3f")
        if len(table := found.by_date.iloc[:, :SHOWN_SOURCES]):
            span = table.index.max() - table.index.min()
            print_table("The shares by the query's date", table.rename(index=lambda t: show_time(t, span)), ".1%")
    if options.plot:
        plots().plot_receipt(found, options.plot)


def _consensus(corpus: datasets.Dataset, options: Namespace, **settings: Any) -> None:
    found = consensus_at(corpus, options.time, options.claim or (), window=options.window, **settings)
    if options.json:
        fields = {name: value for name, value in vars(found).items() if not isinstance(value, np.ndarray)}
        print_json(fields | {"speed": float(np.linalg.norm(found.motion)), "claims": records(found.claims)})
    else:
        print(f"The consensus of {found.events:,} events in the {found.window} before {found.time}")
        print(f"Most typical: {one_line(found.typical, 100)}\nMost aligned: {one_line(found.leading, 100)}")
        if found.rising:
            print("Rising:", *map(one_line, found.rising), "\nFalling:", *map(one_line, found.falling))
        if len(table := found.claims.set_index("text")):
            table = table.assign(farther_than=table.farther_than.map("{:.0%}".format))
            print_table("Distance from it, and alignment with its motion", table, ".3f")
    if options.plot:
        plots().plot_consensus(found, options.plot)


def _track_record(corpus: datasets.Dataset, options: Namespace, **settings: Any) -> None:
    table = track_record(corpus, options.time, window=options.window, **settings)
    measure = "approach" if options.outcome_column is None else "outcome"
    shown = table if len(table) <= 2 * SHOWN_SOURCES else pd.concat([table[:SHOWN_SOURCES], table[-SHOWN_SOURCES:]])
    if options.json:
        print_json({"measure": measure, "sources": records(table.reset_index())})
    else:
        print_table(f"The mean {measure} of each source's claims: {len(shown)} of {len(table):,} sources", shown)
    if options.plot:
        plots().plot_track_record(shown, measure, options.plot)


def run(options: Namespace) -> None:
    name = options.checkpoint or options.model
    if options.time is None and not options.track_record:
        raise ValueError("Give --time: the date of the query, the claim or the consensus.")
    if options.query is not None and name is None:
        raise ValueError("A receipt is read from a model. Give a checkpoint before the flags.")
    corpus = read_corpus(options, saved_processor(name))
    settings = time_format(options)
    if name is not None:
        model, processor = load_for_inference(name, load_settings(options))
        settings |= {"model": model, "processor": processor}
    if options.track_record:
        _track_record(corpus, options, **settings)
    elif options.query is not None:
        _receipt(corpus, options, **settings)
    else:
        _consensus(corpus, options, **settings)
