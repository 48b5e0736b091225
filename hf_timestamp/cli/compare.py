"""`hf-timestamp compare`."""

from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

from ..analysis.report import comparison_report
from ..analysis.tables import comparison_tables
from ..data.prefix import PREFIX_FORMATS
from ..training.arms import Setting, plan_arms
from ..training.compare import Runs, compare, make_splits
from ..training.output_folder import locked
from ..training.records import RESULTS_FILE, write_record
from .common import read_corpus
from .train import read_recipe, training_arguments

DEFAULT_SEEDS = (0, 1, 2)


def run(options: Namespace) -> None:
    args, folder = training_arguments(options, {"save_strategy": "no"}), Path(options.output_dir)
    if args.push_to_hub or args.resume_from_checkpoint or args.eval_strategy != "no":
        raise ValueError("A comparison resumes and evaluates by itself, and pushes nothing. Drop the flag for that.")
    if folder.exists() and any(folder.iterdir()) and not (folder / "comparison_runs").is_dir():
        raise ValueError(f"{folder} already exists and holds no comparison. Choose another --output-dir.")
    triplet = (options.mode or "embedding") if options.triplet else None
    arms = plan_arms(options.arms, options.shuffled, triplet, options.source_column is not None)
    seeds = list(dict.fromkeys(options.seeds or (DEFAULT_SEEDS if options.seed is None else [options.seed])))
    recipe = read_recipe(options)
    with args.main_process_first(desc="reading"):
        splits = make_splits(read_corpus(options), recipe, options.validate)
    (folder / "comparison_runs").mkdir(parents=True, exist_ok=True)
    setting = Setting(options.model, splits, recipe, args, options.label_columns, options.max_eval_contexts)
    runs = Runs(setting, folder / "comparison_runs", options.keep_models)
    with locked(folder) if args.process_index == 0 else nullcontext():
        results = compare(runs, arms, seeds, options.prefix_formats or PREFIX_FORMATS)
        if args.process_index:
            return
        write_record(folder / RESULTS_FILE, results)
        (folder / "report.html").write_text(comparison_report(results), encoding="utf-8")
    for title, table in comparison_tables(results).items():
        print(f"\n{title}\n{table.to_string(index=False)}")
    print(f"\nThe report is {folder / 'report.html'}")
