"""The forecasting experiment of papers 000 and 002, with more signals and stronger baselines."""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch

from hf_timestamp import fit_forecaster
from hf_timestamp.series import forecast_batch, read_series

from .jobs import SEEDS, TUNING_SEED, Runner, spread_table
from .synthetic import future_fifth, paper_signal, two_cycles

RANGES_SECONDS = {"seconds": 50.0, "days": 40 * 86_400.0, "years": 4 * 365 * 86_400.0}
TASKS = [("two cycles", name) for name in RANGES_SECONDS] + [("paper's signal", "years"), ("CO₂", "years")]
CONTEXTS = {"ordered": {"sampling": "ordered", "horizon": 1}, "random": {"sampling": "random", "horizon": 25}}
ARMS: dict[str, dict[str, Any]] = {
    "default": {},
    "no period search": {"cycles": []},
    **{name: {"encoding": name, "use_ages": False} for name in ("paper000", "paper002", "calendar", "none")},
    **{name: {"encoding": name} for name in ("sinusoids", "time2vec")},
}
AGES_ARE_TUNED = ("sinusoids", "time2vec")
LEARNING_RATES = (1e-3, 3e-3, 1e-2)
ABLATIONS = ("naive_normalisation", "no_detach", "no_spectral_norm")


def _table(signal: str, span: str, seed: int) -> pd.DataFrame:
    if signal == "CO₂":
        from statsmodels.datasets import co2

        return co2.load_pandas().data.dropna().rename_axis("time").reset_index().rename(columns={"co2": "value"})
    return (two_cycles if signal == "two cycles" else paper_signal)(RANGES_SECONDS[span], seed)


def forecast_run(signal: str, span: str, seed: int, validate: bool = False, **settings: Any) -> dict[str, Any]:
    """The last checkpoint's MSE on every row of the future fifth, each predicted from rows before it."""
    table = _table(signal, span, seed)
    table = table[~future_fifth(table)] if validate else table
    future = future_fifth(table)
    model = fit_forecaster(table[~future], "time", "value", seed=seed, **settings)
    targets, generator = torch.from_numpy(np.flatnonzero(future)), torch.Generator().manual_seed(seed)
    batch = forecast_batch(*read_series(table, "time", "value", {})[:2], targets, model.config, generator)
    with torch.no_grad():
        errors = model(**batch).prediction - batch["labels"]
    return {
        "mse": errors.square().mean().item(),
        "latest_value_mse": (batch["values"][:, 0] - batch["labels"]).square().mean().item(),
        "gate_periodic": model.periodic_share(),
    }


def _tune(runner: Runner) -> dict[Any, dict[str, Any]]:
    """Each arm's best settings for each signal and context, on a validation split of a seed of its own."""
    jobs = []
    for signal, context, arm, rate in product(dict(TASKS), CONTEXTS, ARMS, LEARNING_RATES):
        for ages in ({"use_ages": True}, {"use_ages": False}) if arm in AGES_ARE_TUNED else ({},):
            chosen = CONTEXTS[context] | ARMS[arm] | ages | {"learning_rate": rate}
            trial = {"signal": signal, "span": "years", "seed": TUNING_SEED, "validate": True}
            jobs.append(({"key": (signal, context, arm), "chosen": chosen}, trial | chosen))
    trials = runner.run(forecast_run, jobs)
    return trials.loc[trials.groupby("key").mse.idxmin()].set_index("key").chosen.to_dict()


def forecast_tables(runner: Runner) -> str:
    best = _tune(runner)

    def job(
        signal: str, span: str, context: str, arm: str, seed: int, ablation: str | None = None
    ) -> tuple[dict, dict]:
        task = f"{signal}, {span}" if signal == "two cycles" else signal
        labels = {"task": task, "context": context, "arm": arm, "ablation": ablation or "whole"}
        settings = best[signal, context, arm] | ({"ablations": [ablation]} if ablation else {})
        return labels, {"signal": signal, "span": span, "seed": seed} | settings

    results = runner.run(forecast_run, (job(*task, *rest) for task in TASKS for rest in product(CONTEXTS, ARMS, SEEDS)))
    latest = results[results.arm == "default"].assign(arm="the latest value", mse=lambda rows: rows.latest_value_mse)
    parts = []
    for context, rows in pd.concat([results, latest]).groupby("context", sort=False):
        parts += [f"Test MSE, {context} context", spread_table(rows, "arm", "task", "mse", ".3f")]
    cases = product(("default", "paper000"), SEEDS, (None, *ABLATIONS))
    ablated = runner.run(forecast_run, (job("paper's signal", "years", "random", *case) for case in cases))
    parts += ["Ablations on the paper's signal, random context: test MSE, then the gate's share of oscillators"]
    parts += [spread_table(ablated, "ablation", "arm", value, ".3f") for value in ("mse", "gate_periodic")]
    return "\n\n".join(parts)
