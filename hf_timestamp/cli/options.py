"""The command line's grammar. It imports nothing slow, so that `--help` is instant."""

import argparse
from typing import Any

from .. import __version__

MODES = ["ordinal", "embedding", "fixed_rotation", "rotation", "both"]
GENERATORS = ["rotation", "decay", "damped_rotation", "jordan"]


def _add(group: Any, flag: str, text: str, **settings: Any) -> None:
    """Each flag also takes the underscores that transformers' flags have."""
    group.add_argument(*dict.fromkeys([f"--{flag}", f"--{flag.replace('-', '_')}"]), help=text, **settings)


def _time_format(group: Any) -> None:
    _add(group, "timezone", "the zone of times that name none, such as Europe/Paris (default: UTC)", metavar="ZONE")
    _add(group, "date-order", "the order of a date such as 01/02/03", choices=["dmy", "mdy", "ymd"])
    _add(
        group, "time-unit", "what a plain number is", choices=["year", "yyyymmdd", "spreadsheet", "s", "ms", "us", "ns"]
    )
    _add(
        group, "latest-year", "the latest year that two digits can mean (default: this year)", type=int, metavar="YEAR"
    )


def _corpus(parser: argparse.ArgumentParser, optional: str | None = None) -> None:
    """`optional` says what the corpus is for, if the command can do without one."""
    group = parser.add_argument_group("corpus", optional)
    _add(group, "data", "files, a folder, a glob or a Hub data set", nargs="+", required=optional is None)
    _add(group, "text-column", "dots reach nested fields (default: the obvious column)", metavar="NAME")
    _add(group, "time-column", "(default: the obvious column)", metavar="NAME")
    _add(group, "source-column", "who wrote each event (default: no sources)", metavar="NAME")
    _add(group, "stream-column", "events with the same value share timelines (default: one stream)", metavar="NAME")
    _time_format(group)
    _add(group, "encoding", "the encoding of text files (default: utf-8)", default="utf-8")
    _add(group, "data-split", "a Hub data set's split (default: train)", metavar="NAME")
    _add(group, "data-config", "a Hub data set's configuration", metavar="NAME")


def _run(
    parser: argparse.ArgumentParser, model: str | None = None, output_dir: str | None = None, single: bool = True
) -> None:
    parser.epilog = "Every flag of transformers' TrainingArguments works too, such as --learning-rate and --bf16."
    group = parser.add_argument_group("run")
    _add(group, "model", "a Hub name or a folder", required=model is None, default=model)
    _add(group, "output-dir", "where the results go", required=output_dir is None, default=output_dir)
    _add(group, "max-steps", "the number of training steps", type=int, metavar="N")
    _add(group, "seed", "(default: 42)", type=int, metavar="N")
    if single:
        _add(group, "resume", "continue the run in the output folder, if there is one", action="store_true")
        _add(group, "overwrite-output-dir", "replace the folder's run, once the new one is whole", action="store_true")
        _add(group, "public", "let --push-to-hub publish the model, with its source names", action="store_true")
    lora = "train a LoRA adapter, of rank 16 unless one is given, and the time channel"
    _add(group, "lora", lora, nargs="?", type=int, const=16, dest="lora_rank", metavar="RANK")
    _add(group, "freeze-backbone", "train the time channel alone", action="store_true")
    sampled = "train on a sample of the vocabulary; 0 for all of it (default: 8192 for a small model on a CPU, else 0)"
    _add(group, "sampled-tokens", sampled, type=int, metavar="N")
    scored = (
        f"contexts scored in each split (default: {'all, or 25,000 tokens if a fraction is given' if single else 200})"
    )
    _add(group, "max-eval-contexts", scored, type=int, default=None if single else 200, metavar="N")

    group = parser.add_argument_group("time channel")
    scope = "" if single else ", in the arms of --triplet"
    _add(group, "mode", f"where time enters{scope} (default: embedding)", choices=MODES)
    _add(
        group,
        "cycles",
        "names (hour, day, year) or seconds (default: search for them)",
        nargs="*",
        metavar="PERIOD",
    )
    _add(group, "drift-turns", "turns of the fastest drift (default: up to 40, by the cycles)", type=float, metavar="N")
    _add(group, "time-encoding", "the embedding's form (default: fitted)", choices=["fitted", "paper000", "paper002"])
    _add(group, "lexicon-size", "tokens whose logits follow the time (default: 10000)", type=int, metavar="N")
    _add(group, "angles", "the angles' form (default: fitted)", choices=["fitted", "paper003"])
    if single:
        _add(group, "generator", "add an encoding of elapsed time (default: none)", choices=GENERATORS)
        _add(group, "time-scales", "its shortest and longest gap (default: the corpus's)", nargs=2, metavar="PERIOD")
    _add(group, "unordered", "place events by their times alone; the last reads the others", action="store_true")
    _add(group, "min-source-count", 'rarer sources share the "unknown" entry (default: 3)', type=int, metavar="N")
    _add(group, "time-learning-rate", "(default: 0.003)", type=float, metavar="RATE")
    _add(group, "time-dropout", "how often a time or a source is hidden (default: 0.1)", type=float, metavar="SHARE")

    group = parser.add_argument_group("examples")
    _add(group, "context-length", "the most tokens in a context", type=int, metavar="N")
    samplings = ["consecutive", "single", "random", "log_uniform"]
    _add(group, "sampling", "which events share a context (default: consecutive)", choices=samplings)
    heldout, future = ("about 25,000 tokens, at most 0.05", 0) if single else (0.05, 0.05)
    _add(group, "heldout-fraction", f"the share in held-out spans (default: {heldout})", type=float, metavar="SHARE")
    _add(group, "future-fraction", f"the newest share, kept back (default: {future})", type=float, metavar="SHARE")


def _output(parser: argparse.ArgumentParser) -> None:
    _add(parser, "plot", "write the plots to this .png, .svg or .pdf file", metavar="FILE")
    _add(parser, "json", "print JSON, with every row, in place of the tables", action="store_true")


def _date(parser: argparse.ArgumentParser) -> None:
    asked = parser.add_mutually_exclusive_group(required=True)
    _add(asked, "text", "texts to date", nargs="+")
    _add(asked, "file", "files that hold one text each", nargs="+")
    _add(asked, "phrase", "phrases whose probability to follow across the years", nargs="+")
    _add(parser, "prompt", "the text before a phrase (default: none)", default="")
    _add(parser, "between", "the first and last candidate (default: the training range)", nargs=2, metavar="TIME")
    _add(parser, "level", "the interval's probability (default: 0.8)", type=float, default=0.8)
    _add(parser, "temperature", "divides the log-likelihoods; higher widens the interval (default: 1.4)", type=float)
    _add(parser, "calibrate", "measure the temperature on 100 passages of --data", action="store_true")
    _add(parser, "all", "calibrate on any of --data, which the model has never seen", action="store_true")
    _add(parser, "time", "when it was written, to ask only by whom")
    _add(parser, "source", "who wrote it, to ask only when", metavar="NAME")
    _add(parser, "sources", "the writers to consider; no name skips that (default: all)", nargs="*", metavar="NAME")
    _output(parser)
    _corpus(parser, "Dated texts, such as the training corpus. Their word counts sharpen the date.")


def _trust(parser: argparse.ArgumentParser) -> None:
    asked = parser.add_mutually_exclusive_group(required=True)
    _add(asked, "query", "the receipt: which sources the model relies on when it reads this after the corpus")
    _add(asked, "claim", "early or wrong: where these texts lie against the consensus and its motion", nargs="+")
    _add(asked, "consensus", "the consensus and its motion alone", action="store_true")
    _add(asked, "track-record", "how each source's claims fared", action="store_true")
    _add(parser, "time", "the date of the query or claim; nothing later is read")
    _output(parser)
    group = parser.add_argument_group("receipt")
    _add(group, "answer", "text that follows the query, and is scored in its place")
    _add(group, "dates", "other dates for the query (default: nine over the training range)", nargs="*", metavar="TIME")
    _add(group, "context-length", "(default: the model's, up to 2048)", type=int, metavar="N")
    group = parser.add_argument_group(
        "claims and track records", "Without a checkpoint, texts are placed by their words."
    )
    _add(group, "window", 'such as "2 years" (default: a share of the corpus\'s range)', metavar="PERIOD")
    _add(group, "outcome-column", "how each claim turned out: a number, or yes or no", metavar="NAME")
    _add(group, "outcome-time-column", "when that became known; needed with --time", metavar="NAME")
    _corpus(parser)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hf-timestamp", description="Give a language model a sense of when a text was written, and by whom."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    def checkpoint(parser: argparse.ArgumentParser, required: bool = True) -> None:
        group = parser.add_mutually_exclusive_group(required=required)
        group.add_argument("checkpoint", nargs="?", help="a trained model: a folder or a Hub name")
        _add(group, "model", "the same, as a flag")

    demo = command("demo", "fine-tune pythia-14m on the State of the Union addresses")
    _run(demo, "EleutherAI/pythia-14m", "hf-timestamp-demo")

    train = command("train", "convert a model and fine-tune it on a timestamped corpus")
    _corpus(train)
    _run(train)

    compare = command("compare", "train each method on the same events, and say which differences are real")
    _corpus(compare)
    _run(compare, single=False)
    group, arms = compare.add_argument_group("comparison"), [*MODES, "text_prefix"]
    usual, arms = arms, arms + [f"generator_{name}" for name in GENERATORS]
    which = f"any of {', '.join(arms)} (default: all but the generators)"
    _add(group, "arms", which, nargs="+", choices=arms, default=usual, metavar="ARM")
    _add(group, "seeds", "(default: 0 1 2, or --seed alone)", nargs="+", type=int, metavar="N")
    _add(
        group,
        "shuffled",
        "arms to run again with shuffled dates",
        nargs="+",
        choices=arms[1:],
        default=[],
        metavar="ARM",
    )
    _add(group, "triplet", "add content alone, with time, with source and with both", action="store_true")
    _add(group, "label-columns", "predict these yes-or-no labels, not the text", nargs="+", default=[], metavar="NAME")
    _add(group, "prefix-formats", "strftime formats for text_prefix to choose from", nargs="+", metavar="FORMAT")
    _add(
        group,
        "validate",
        "for tuning: leave the test splits out, and split the training events again",
        action="store_true",
    )
    _add(group, "keep-models", "save each run's model", action="store_true")

    evaluate = command("evaluate", "score a corpus with its true dates, shuffled dates and no dates")
    checkpoint(evaluate)
    _corpus(evaluate)
    _add(evaluate, "all", "score every event, even from times that the model was trained on", action="store_true")
    _add(evaluate, "context-length", "(default: that of training)", type=int, metavar="N")
    _add(evaluate, "max-eval-contexts", "contexts scored in each split (default: all)", type=int, metavar="N")
    _add(evaluate, "seed", "the seed of the sample and the shuffle (default: 0)", type=int, default=0, metavar="N")
    _add(evaluate, "json", "print JSON in place of the table", action="store_true")

    generate = command("generate", "continue a prompt as of a given time")
    checkpoint(generate)
    _add(generate, "prompt", "the text to continue", default="")
    when = '"unknown", or one or more times; each gives one continuation'
    generate.add_argument("--time", "--timestamp", nargs="+", help=when)
    _add(generate, "source", "who is writing")
    _add(generate, "reply-time", "write a new event at this time, in place of continuing the prompt")
    _add(generate, "reply-source", "write a new event by this source")
    _time_format(generate)
    _add(generate, "max-new-tokens", "(default: 60)", type=int, default=60, metavar="N")
    _add(generate, "temperature", "0 takes the likeliest token (default: 0.7)", type=float, default=0.7)
    _add(generate, "num-beams", "(default: 1)", type=int, default=1, metavar="N")
    _add(generate, "seed", "(default: 0)", type=int, default=0, metavar="N")

    inspect = command("inspect", "show the periods that a model uses, its gate, lambda and its added parameters")
    checkpoint(inspect)
    _output(inspect)

    date = command("date", "say when and by whom a text was written, or follow a phrase across the years")
    checkpoint(date)
    _date(date)

    trust = command("trust", "show which sources a model relies on, and whether a claim is early or only far out")
    checkpoint(trust, required=False)
    _trust(trust)

    push = command("push", "upload a checkpoint's weights, code, processor and card to the Hub")
    push.add_argument("checkpoint", help="a trained model's folder")
    push.add_argument("repo_id", help="the repository, such as someone/my-model")
    _add(push, "public", "push to a public repository; it lists the source names", action="store_true")
    _add(push, "merge", "upload an adapter merged into its base", action="store_true")
    _add(push, "revision", "the branch (default: main)", metavar="NAME")
    return parser
