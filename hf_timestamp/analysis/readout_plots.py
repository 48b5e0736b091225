"""Pictures of a dating, a receipt, a consensus and a track record."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from .dating import Dating
from .discourse import Consensus
from .passages import one_line
from .receipt import Receipt

SHOWN = 10


@contextmanager
def _panels(path: str | Path, count: int) -> Iterator[Any]:
    with rc_context({"text.parse_math": False}):  # a user's "$" is no formula
        figure = Figure(figsize=(8, 3.2 * count), layout="constrained")
        yield figure.subplots(count, squeeze=False)[:, 0]
        figure.savefig(path, dpi=120)


def _over_time(axes: Any, lines: dict[str, pd.Series], **labels: str) -> None:
    drawn = [axes.plot(line.sort_index().index.tz_localize(None), line.sort_index())[0] for line in lines.values()]
    axes.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))
    axes.legend(drawn, [one_line(name) for name in lines], frameon=False, fontsize=8)
    axes.set(**labels)


def _bars(axes: Any, values: pd.Series, errors: Any = None, **labels: str) -> None:
    axes.barh(range(len(values)), values, xerr=errors)
    axes.set_yticks(range(len(values)), map(one_line, values.index))
    axes.invert_yaxis()
    axes.set(**labels)


def plot_datings(datings: dict[str, Dating], writers: dict[str, pd.Series], path: str | Path) -> None:
    """Each text's probability over time with its interval shaded, and its likeliest sources."""
    with _panels(path, bool(datings) + len(writers)) as panels:
        if datings:
            lines = {text: dating.probabilities for text, dating in datings.items()}
            _over_time(panels[0], lines, title="When it was written", ylabel="probability")
            for line, dating in zip(list(panels[0].lines), datings.values(), strict=True):
                panels[0].axvspan(dating.low, dating.high, color=line.get_color(), alpha=0.12, linewidth=0)
            panels[0].set_ylim(bottom=0)
        for axes, (text, shares) in zip(panels[bool(datings) :], writers.items(), strict=True):
            _bars(axes, shares.head(SHOWN), title=f"Who wrote: {one_line(text, 50)}", xlabel="probability")


def plot_phrases(histories: dict[str, pd.Series], path: str | Path) -> None:
    with _panels(path, 1) as (axes,):
        lines = {phrase: history / np.log(10) for phrase, history in histories.items()}
        _over_time(axes, lines, title="The chance that the phrase comes next", ylabel="log₁₀ probability")


def plot_receipt(receipt: Receipt, path: str | Path) -> None:
    top = receipt.sources.head(SHOWN)
    with _panels(path, 2 + (not receipt.by_date.empty)) as panels:
        _bars(panels[0], top.attention, title="Share of the attention")
        panels[0].xaxis.set_major_formatter(PercentFormatter(1))
        _bars(panels[1], top.left_out, title="Change in log-likelihood when left out", xlabel="nats")
        for axes in panels[2:]:
            _over_time(axes, dict(receipt.by_date[top.index].items()), title="Share by the query's date")
            axes.yaxis.set_major_formatter(PercentFormatter(1))


def plot_consensus(consensus: Consensus, path: str | Path) -> None:
    with _panels(path, 1) as (axes,):
        drawn = [axes.scatter(*consensus.spread.T, s=5, color="#999999", alpha=0.4, linewidths=0)]
        drawn += [axes.scatter(claim.distance, claim.alignment) for claim in consensus.claims.itertuples()]
        axes.axhline(0, color="black", linewidth=0.5)
        axes.set(title=f"The {consensus.window} before {consensus.time}", xlabel="distance", ylabel="alignment")
        axes.legend(drawn, ["the window's events", *map(one_line, consensus.claims.text)], fontsize=8)


def plot_track_record(shown: pd.DataFrame, measure: str, path: str | Path) -> None:
    with _panels(path, 1) as (axes,):
        axes.figure.set_figheight(1.5 + 0.25 * len(shown))
        _bars(axes, shown["mean"], (shown.high - shown["mean"]).fillna(0), title=f"Mean {measure}, with 95% intervals")
