"""`hf-timestamp date`."""

import logging
import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ..analysis.authorship import attribute_text
from ..analysis.dating import Dating, calibrate_dating, date_text, phrase_history
from ..analysis.ngram_counts import count_wording
from ..analysis.texts import one_line
from ..conversion.trained_times import unseen_parts
from ..settings import CALIBRATION_PASSAGES, DATING_TEMPERATURE
from ..training.checkpoints import load_for_inference
from .common import by_time, load_settings, plots, print_json, print_table, read_corpus, show_time, time_format

logger = logging.getLogger(__name__)

SHOWN_SOURCES = 5
SHOWN_DATES = 9
LEAST_LEAD = 1.1  # a writer is named only if this many times as likely as by chance


def _read(name: str, encoding: str) -> str:
    try:
        return Path(name).read_text(encoding=encoding).removeprefix("\ufeff")
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{name} cannot be read as {encoding} ({error}). Set --encoding.") from None


def _print_phrase_headlines(histories: dict[str, pd.Series]) -> None:
    for phrase, history in histories.items():
        span = history.index[-1] - history.index[0]
        peak, trough = show_time(history.idxmax(), span), show_time(history.idxmin(), span)
        ratio = np.exp(history.max() - history.min())
        print(f"{one_line(phrase)!r} is likeliest around {peak}, and {ratio:.3g} times as likely as around {trough}.")


def _phrases(model: Any, processor: Any, options: Namespace) -> None:
    settings = {"source": options.source, "between": options.between} | time_format(options)
    found = {phrase: phrase_history(model, processor, phrase, options.prompt, **settings) for phrase in options.phrase}
    if options.json:
        print_json({"phrases": [{"phrase": p, "log_probability": by_time(history)} for p, history in found.items()]})
    else:
        _print_phrase_headlines(found)
        table = np.exp(pd.DataFrame(found))
        table = table.iloc[np.linspace(0, len(table) - 1, SHOWN_DATES).astype(int)]
        span = table.index[-1] - table.index[0]
        print_table("The chance that the phrase comes next", table.rename(index=lambda t: show_time(t, span)), ".2e")
    if options.plot:
        plots().plot_phrases(found, options.plot)


def _calibrate(model: Any, processor: Any, texts: list[str], corpus: Any, wording: Any, options: Namespace) -> float:
    unseen = corpus if options.all else unseen_parts(model, corpus).get("heldout")
    if unseen is None:
        raise ValueError(
            "Calibration needs unseen texts from inside the model's range, and all of these are from times that it was "
            "trained on. If it never saw these texts, add --all."
        )
    # At most half, so that a passage keeps its neighbours in the counts, as a new text would have them.
    size = min(math.ceil(len(unseen) / 2), CALIBRATION_PASSAGES)
    sample = unseen.select(np.random.default_rng(0).permutation(len(unseen))[:size])
    others = wording.without(sample, processor)
    tokens = int(np.median([len(ids) for ids in processor.tokenize(texts)]))
    temperature = calibrate_dating(model, processor, sample, tokens, wording=others, level=options.level)
    logger.info(f"Calibrated for texts of {tokens:,} tokens. Next time, give --temperature {temperature:.3g}.")
    return temperature


def _print_json(
    datings: dict[str, Dating], writers: dict[str, pd.Series], temperature: float, options: Namespace
) -> None:
    rows: dict[str, dict[str, Any]] = {
        name: {"text" if options.text else "file": name} for name in [*datings, *writers]
    }
    for name, dating in datings.items():
        rows[name] |= vars(dating) | {"probabilities": by_time(dating.probabilities)}
    for name, shares in writers.items():
        rows[name]["sources"] = shares.to_dict()
    print_json({"level": options.level, "temperature": temperature, "texts": list(rows.values())})


def _headline(name: str, dating: Dating | None, shares: pd.Series | None) -> str:
    text = repr(one_line(name))
    answers = [] if dating is None else [f"around {show_time(dating.best, span=dating.high - dating.low)}"]
    if shares is not None:
        share, chance = shares.iloc[0], 1 / len(shares)
        if len(shares) > 1 and share < LEAST_LEAD * chance:
            when = f" It was most likely written {answers[0]}." if answers else ""
            return f"No writer stands out for {text}.{when}"
        answers.append(f"by {one_line(shares.index[0])!r} ({share:.1%}, where chance is {chance:.1%})")
    return f"{text} was most likely written {', '.join(answers)}."


def _interval_row(dating: Dating) -> dict[str, str]:
    span, candidates = dating.high - dating.low, dating.probabilities.index
    times = {"best guess": dating.best, "from": dating.low, "to": dating.high}
    chance = min(span / (candidates[-1] - candidates[0]), 1)
    return {title: show_time(time, span) for title, time in times.items()} | {"chance": f"{chance:.0%}"}


def _print_tables(datings: dict[str, Dating], writers: dict[str, pd.Series], level: float) -> None:
    for name in list({**datings, **writers})[:SHOWN_SOURCES]:
        print(_headline(name, datings.get(name), writers.get(name)))
    if datings:
        table = pd.DataFrame.from_dict({name: _interval_row(dating) for name, dating in datings.items()}, "index")
        print_table(
            f"The {level:.0%} interval, and the chance that a date drawn evenly from the range lies in it", table
        )
    for name, shares in writers.items():
        table = shares.head(SHOWN_SOURCES).to_frame().assign(chance=1 / len(shares))
        print_table(f"Who wrote {name[:60]!r}: the likeliest {len(table)} of {len(shares):,}", table, ".1%")


def run(options: Namespace) -> None:
    texts = {text: text for text in options.text or ()}
    texts |= {name: _read(name, options.encoding) for name in options.file or ()}
    if options.calibrate and (options.data is None or options.temperature is not None):
        raise ValueError("--calibrate measures the temperature on --data. Give that, and no --temperature.")
    model, processor = load_for_inference(options.checkpoint or options.model, load_settings(options))
    if options.phrase:
        return _phrases(model, processor, options)

    wording = None
    temperature = DATING_TEMPERATURE if options.temperature is None else options.temperature
    if options.data is not None:
        corpus = read_corpus(options, processor)
        wording = count_wording(corpus, processor)
        if options.calibrate:
            temperature = _calibrate(model, processor, list(texts.values()), corpus, wording, options)
    settings: dict[str, Any] = {"temperature": temperature} | time_format(options)
    # Whichever of the two is not given, and the model can tell, is asked for.
    asks_source = options.sources or (processor.sources and options.source is None and options.sources is None)
    asks_time = options.time is None and (model.config.reads_dates or not asks_source)
    datings, writers = {}, {}
    for name, text in texts.items():
        if asks_time:
            search = {"wording": wording, "between": options.between, "level": options.level}
            datings[name] = date_text(model, processor, text, options.source, **search, **settings)
        if asks_source or not asks_time:
            writers[name] = attribute_text(model, processor, text, options.time, sources=options.sources, **settings)

    if options.json:
        _print_json(datings, writers, temperature, options)
    else:
        _print_tables(datings, writers, options.level)
    if options.plot:
        plots().plot_datings(datings, writers, options.plot)
