"""`hf-timestamp compare`."""

from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

from ..analysis.report import comparison_report, comparison_tables
from ..settings import COMPARE_SEEDS, COMPARE_TRAINING, PREFIX_FORMATS
from ..training.comparison import ComparisonConfig, ComparisonRuns, compare, comparison_splits, plan_arms
from ..training.output_folder import RESULTS_FILE, locked, write_record
from ..training.processes import first_process_first
from .common import read_corpus
from .train import read_settings, read_training_arguments

RUNS_FOLDER = "comparison_runs"


def run(options: Namespace) -> None:
    settings = read_settings(options)
    args = read_training_arguments(options, COMPARE_TRAINING)
    folder = Path(options.output_dir)
    if args.push_to_hub or args.resume_from_checkpoint or args.eval_strategy != "no":
        raise ValueError("A comparison resumes and evaluates by itself, and pushes nothing. Drop the flag for that.")
    if folder.exists() and any(folder.iterdir()) and not (folder / RUNS_FOLDER).is_dir():
        raise ValueError(f"{folder} already exists and holds no comparison. Choose another --output-dir.")
    arms = plan_arms(
        options.arms,
        shuffled=options.shuffled,
        triplet=settings.mode if options.triplet else None,
        sources=options.source_column is not None,
    )
    seeds = options.seeds or (COMPARE_SEEDS if options.seed is None else [options.seed])
    with first_process_first(args):
        splits = comparison_splits(read_corpus(options), settings, options.validate)

    (folder / RUNS_FOLDER).mkdir(parents=True, exist_ok=True)
    config = ComparisonConfig(options.model, splits, settings, args, labels=options.label_columns)
    runs = ComparisonRuns(config, folder / RUNS_FOLDER, keep_models=options.keep_models)
    with locked(folder) if args.process_index == 0 else nullcontext():
        results = compare(runs, arms, list(dict.fromkeys(seeds)), options.prefix_formats or PREFIX_FORMATS)
        if args.process_index != 0:
            return
        write_record(folder / RESULTS_FILE, results)
        (folder / "report.html").write_text(comparison_report(results), encoding="utf-8")
    for title, table in comparison_tables(results).items():
        print(f"\n{title}\n{table.to_string(index=False)}")
    print(f"\nThe report is {folder / 'report.html'}")
