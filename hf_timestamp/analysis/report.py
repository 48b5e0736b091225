"""A comparison as one self-contained HTML page."""

import base64
import io
from html import escape
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from .tables import SPLIT_NAMES, comparison_tables

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h2 { font-size: 1.1rem; margin-top: 2rem } img { max-width: 100% } div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .8rem; text-align: left; border-bottom: 1px solid #ddd; white-space: nowrap }
"""
VERDICT_COLOURS = {"better": "#009e73", "worse": "#d55e00"}


def _differences(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(10, 1.2 + 0.15 * len(results["differences"])), layout="constrained")
    for axes, (split, title) in zip(figure.subplots(1, 2, sharey=True), SPLIT_NAMES.items(), strict=True):
        rows = [row for row in reversed(results["differences"]) if row["split"] == split]
        for place, row in enumerate(rows):
            margin = row["interval"][1] - row["difference"] if row["interval"] else None
            colour = VERDICT_COLOURS.get(row["verdict"], "#777777")
            axes.errorbar(row["difference"], place, xerr=margin, fmt="o", color=colour, capsize=3)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_yticks(range(len(rows)), [f"{row['arm']} − {row['against']}" for row in rows])
        axes.set(title=title, xlabel="difference in loss")
        axes.locator_params("x", nbins=5)
    return figure


def _periods(results: dict[str, Any], base: str) -> Figure:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    for axes, (split, title) in zip(figure.subplots(1, 2), SPLIT_NAMES.items(), strict=True):
        losses = {name: pd.DataFrame(arm[f"{split}_loss_by_period"]).mean() for name, arm in results["arms"].items()}
        for name, loss in losses.items():
            style = "--" if name.endswith("_shuffled") else "-"
            axes.plot(range(len(loss)), loss - losses[base], style, marker="o", markersize=3, label=name)
        starts = losses[base].index
        days = starts.str[:10]
        axes.set_xticks(range(len(starts)), days if days.is_unique else starts, rotation=30, ha="right")
        axes.set(title=title, xlabel="period starting")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def _lambda(trajectories: dict[str, list[dict[str, float]]]) -> Figure:
    figure = Figure(figsize=(10, 3), layout="constrained")
    axes = figure.subplots()
    for number, (name, seeds) in enumerate(trajectories.items()):
        for seed, values in enumerate(seeds):
            label = None if seed else name
            axes.plot([0, *map(int, values)], [1, *values.values()], color=f"C{number}", label=label)
    axes.set(xlabel="step", ylabel="λ")
    axes.legend(frameon=False)
    return figure


def _picture(title: str, figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg")
    data = base64.b64encode(image.getvalue()).decode()
    return f'<h2>{escape(title)}</h2><img alt="{escape(title)}" src="data:image/svg+xml;base64,{data}">'


def comparison_report(results: dict[str, Any]) -> str:
    base = "ordinal" if "ordinal" in results["arms"] else next(iter(results["arms"]))
    parts = [
        f"<h1>Ways to give {escape(results['model'])} time</h1>",
        f"<p>Every arm saw the same events in the same order. Seeds: {', '.join(map(str, results['seeds']))}. "
        "A figure is the mean ± the standard deviation over seeds.</p><ul>",
        *(f"<li>{SPLIT_NAMES.get(name, name)}: {escape(text)}</li>" for name, text in results["splits"].items()),
        "</ul>",
    ]
    if results["differences"]:
        parts.append(_picture("Differences, with 95% intervals; grey is no clear difference", _differences(results)))
    for title, table in comparison_tables(results).items():
        parts.append(f"<h2>{escape(title)}</h2><div>{table.to_html(index=False, border=0, escape=True)}</div>")
    parts.append(_picture(f"Loss by period, less that of {base}", _periods(results, base)))
    if trajectories := {name: arm["lambda"] for name, arm in results["arms"].items() if arm["lambda"][0]}:
        parts.append(_picture("λ during training, a line for each seed", _lambda(trajectories)))
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>Comparison</title>'
    return (
        f'<!doctype html><html lang="en"><head>{head}<style>{STYLE}</style></head><body>{"".join(parts)}</body></html>'
    )
