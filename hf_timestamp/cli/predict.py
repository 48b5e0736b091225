"""`hf-timestamp predict`."""

from argparse import Namespace
from pathlib import Path

from ..data.columns import named_columns
from ..data.opening import Opening, open_tables
from ..data.store import reading_options
from ..data.table_writer import check_output
from ..training.checkpoints import load_for_inference
from ..training.output_folder import read_run
from ..training.prediction import predict_columns, write_beside
from ..training.tasks import CLASSES, LABELS
from .common import load_settings, read_corpus


def run(options: Namespace) -> None:
    name, output = options.checkpoint or options.model, Path(options.output).expanduser()
    check_output(output, options.overwrite)
    model, processor = load_for_inference(name, load_settings(options), tasks=(CLASSES, LABELS))
    corpus = read_corpus(options, processor, keep_blank_rows=True)
    context_length = options.context_length or (read_run(name) or {}).get("context_length")
    added = predict_columns(model, processor, corpus, context_length)
    columns = reading_options(corpus)["columns"]
    wanted = named_columns(columns.get("text"), columns.get("time"))
    opening = Opening(options.encoding, options.data_split, options.data_config, not options.no_header, wanted)
    tables = open_tables(options.data, opening)
    names = write_beside(tables, added, output)
    print(f"Wrote {len(added):,} rows to {output}, with the new columns {', '.join(map(repr, names))}.")
