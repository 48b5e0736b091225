"""`hf-timestamp compare`."""

from argparse import Namespace
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from ..analysis.conclusion import conclude
from ..analysis.report import comparison_report, comparison_tables, did_time_help
from ..data.store import has_sources
from ..settings import (
    COMPARE_CLASSIFIED_EVENTS,
    COMPARE_SEEDS,
    COMPARE_TRAINING,
    PREFIX_FORMATS,
    TEXT_PREFIX,
    USUAL_ARMS,
)
from ..training.comparison import ComparisonConfig, ComparisonRuns, compare, comparison_splits, plan_arms
from ..training.output_folder import RESULTS_FILE, locked, write_record
from ..training.processes import first_process_first
from ..training.tasks import MASKED, find_labels, find_task
from .common import read_corpus
from .train import read_settings, read_training_arguments

RUNS_FOLDER = "comparison_runs"
# The flags that the `train` command for the best arm leaves out. It also leaves out any for the Hub, such as a token.
OWN_FLAGS = """arms seeds shuffled triplet prefix-formats validate keep-models output-dir mode heldout-fraction
    future-fraction max-eval-contexts max-steps""".split()


def _train_flags(words: list[str]) -> list[str]:
    """Those of the command's words that `train` should get too."""
    kept, is_kept = [], False
    for word in words:
        if word.startswith("--"):
            flag = word[2:].partition("=")[0].replace("_", "-")
            is_kept = flag not in OWN_FLAGS and not flag.startswith("hub-")
        if is_kept:
            kept.append(word)
    return kept


def run(options: Namespace) -> None:
    settings = read_settings(options)
    args = read_training_arguments(options, COMPARE_TRAINING)
    folder = Path(options.output_dir)
    if args.push_to_hub or args.resume_from_checkpoint or args.eval_strategy != "no":
        raise ValueError("A comparison resumes and evaluates by itself, and pushes nothing. Drop the flag for that.")
    if folder.exists() and any(folder.iterdir()) and not (folder / RUNS_FOLDER).is_dir():
        raise ValueError(f"{folder} already exists and holds no comparison. Choose another --output-dir.")
    usual_arms, shuffled = USUAL_ARMS, options.shuffled
    if options.label_column is not None:
        usual_arms = ["ordinal", TEXT_PREFIX, "default"]  # many encoders have no RoPE to turn
        if options.arms is None:
            shuffled = [*shuffled, "default"]  # its class rates learn how common each class is, with any dates
        if "max_eval_contexts" not in settings.given:
            settings = replace(settings, max_eval_contexts=COMPARE_CLASSIFIED_EVENTS)
    seeds = options.seeds or (COMPARE_SEEDS if options.seed is None else [options.seed])
    with first_process_first(args):
        corpus = read_corpus(options)
        if find_task(options.model, corpus) == MASKED:
            raise ValueError(f"{options.model} is a masked LM, not a causal one. To compare it, give --label-column.")
        arms = plan_arms(
            options.arms or usual_arms,
            shuffled=shuffled,
            triplet=settings.mode if options.triplet else None,
            sources=has_sources(corpus),
        )
        splits = comparison_splits(corpus, settings, options.validate)

    (folder / RUNS_FOLDER).mkdir(parents=True, exist_ok=True)
    config = ComparisonConfig(options.model, splits, settings, args, labels=find_labels(corpus))
    runs = ComparisonRuns(config, folder / RUNS_FOLDER, keep_models=options.keep_models)
    with locked(folder) if args.process_index == 0 else nullcontext():
        results = compare(runs, arms, list(dict.fromkeys(seeds)), options.prefix_formats or PREFIX_FORMATS)
        if args.process_index != 0:
            return
        write_record(folder / RESULTS_FILE, results)
        conclusion = conclude(results, _train_flags(options.words))
        (folder / "report.html").write_text(comparison_report(results, conclusion), encoding="utf-8")
    print(f"\n{conclusion.headline}", *(f"- {reason}" for reason in conclusion.reasons), sep="\n")
    print(f"\nTo train it:\n  {conclusion.command}")
    if answers := did_time_help(results):
        print("\nDid time help?", *answers, sep="\n")
    for title, table in comparison_tables(results).items():
        print(f"\n{title}\n{table.to_string(index=False)}")
    print(f"\nThe report is {folder / 'report.html'}")
