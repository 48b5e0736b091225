"""`hf-timestamp predict`."""

from argparse import Namespace
from pathlib import Path

from ..data.table_writer import check_output
from ..data.tables import open_tables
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
    tables = open_tables(options.data, options.encoding, options.data_split, options.data_config)
    names = write_beside(tables, added, output)
    print(f"Wrote {len(added):,} rows to {output}, with the new columns {', '.join(map(repr, names))}.")
