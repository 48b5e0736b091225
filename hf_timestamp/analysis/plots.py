"""Pictures of a trained model."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ..modeling.instants import format_period
from .spectrum import Inspection, Period

COLOURS = {"found": "#d55e00", "set": "#0072b2", "drift": "#999999", "oscillator": "#009e73"}
TICKS_SECONDS = [1e-3, 1, 60, 3600, 86_400, 604_800, 2_592_000, *(31_556_952 * years for years in (1, 10, 100, 1000))]


def _spectrum(axes: Axes, periods: list[Period]) -> None:
    for kind, colour in COLOURS.items():
        if points := [(period.seconds, period.strength) for period in periods if period.kind == kind]:
            seconds, strengths = zip(*points, strict=True)
            axes.vlines(seconds, 0, strengths, colors=colour)
            axes.scatter(seconds, strengths, color=colour, s=18, label=kind)
    for period in (period for period in periods[:4] if period.strength > 0.05):
        point = (period.seconds, period.strength)
        axes.annotate(period.period, point, xytext=(0, 5), textcoords="offset points", ha="center", fontsize=8)
    low, high = min(p.seconds for p in periods) / 2, max(p.seconds for p in periods) * 2
    ticks = [tick for tick in TICKS_SECONDS if low <= tick <= high]
    axes.set(xscale="log", xlim=(low, high), xlabel="period", ylabel="share of the effect")
    axes.set(title=f"Periods of the {periods[0].pathway}", ylim=(0, 1.15 * periods[0].strength or 1))
    axes.set_xticks(ticks, map(format_period, ticks))
    axes.minorticks_off()
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)


def plot_inspection(inspection: Inspection, path: str | Path) -> None:
    """The strength of each period, and the gate's balance over the range. The extension chooses the format."""
    pathways = list(dict.fromkeys(period.pathway for period in inspection.periods))
    panels = len(pathways) + bool(inspection.gate_by_time)
    if not panels:
        raise ValueError(f"There is nothing to plot: this {inspection.model} learns no periods.")
    figure = Figure(figsize=(8, 3 * panels), layout="constrained")
    for number, pathway in enumerate(pathways, 1):
        _spectrum(figure.add_subplot(panels, 1, number), [p for p in inspection.periods if p.pathway == pathway])
    if inspection.gate_by_time:
        axes = figure.add_subplot(panels, 1, panels)
        times = np.array(list(inspection.gate_by_time), dtype="datetime64[us]")
        axes.plot(times, list(inspection.gate_by_time.values()), ".", markersize=3)
        axes.set(title="The gate's balance", ylabel="0 is trend, 1 is oscillators", ylim=(0, 1.02))
    figure.savefig(path, dpi=120)
