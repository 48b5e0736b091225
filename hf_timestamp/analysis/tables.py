"""A comparison's results as tables of text, for the terminal and the report alike."""

from typing import Any

import numpy as np
import pandas as pd

SPLIT_NAMES = {"heldout": "held-out", "future": "future"}


def _spread(values: list[float | None], digits: int) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return "n/a"
    return f"{np.mean(known):.{digits}f}" + (f" ± {np.std(known, ddof=1):.{digits}f}" if len(known) > 1 else "")


def _by_arm(results: dict[str, Any], row: Any) -> pd.DataFrame:
    return pd.DataFrame([{"arm": name} | row(arm) for name, arm in results["arms"].items()])


def _differences(results: dict[str, Any]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "split": SPLIT_NAMES[row["split"]],
            "arm": row["arm"],
            "against": row["against"],
            "difference": f"{row['difference']:+.4f}",
            "95% interval": "{:+.4f} to {:+.4f}".format(*row["interval"]) if row["interval"] else "",
            "verdict": row["verdict"],
        }
        for row in results["differences"]
    )


def comparison_tables(results: dict[str, Any]) -> dict[str, pd.DataFrame]:
    """Each table under its title. A figure is the mean ± the standard deviation over seeds."""
    labels = results["labels"]
    metrics = {"loss": 4, "calibration_error": 4} if labels else {"loss": 4, "perplexity": 2, "calibration_error": 4}
    tables = {}
    for split, title in SPLIT_NAMES.items():

        def scores(arm: dict[str, Any], split: str = split) -> dict[str, str]:
            return {name.replace("_", " "): _spread(arm[f"{split}_{name}"], n) for name, n in metrics.items()}

        tables[f"Scores, {title} (nats per {'label' if labels else 'token'}; lower is better)"] = _by_arm(
            results, scores
        )
        for metric, name in (("ne", "Normalized entropy"), ("auc", "AUC")) if labels else ():

            def by_label(arm: dict[str, Any], key: str = f"{split}_{metric}") -> dict[str, str]:
                return {f"{label} ": _spread(arm[key][label], 4) for label in labels}  # a label may be named "arm"

            tables[f"{name}, {title}"] = _by_arm(results, by_label)
    tables["Paired differences in loss (below zero is better)"] = _differences(results)
    tables["Cost"] = _by_arm(
        results,
        lambda arm: {
            "added parameters": f"{arm['added_parameters'][0]:,} ({arm['parameter_overhead'][0]:.2%})",
            "text tokens trained on": f"{arm['text_tokens'][0]:,}",
            "text tokens a second": _spread(arm["text_tokens_per_second"], 0),
        },
    )
    trials = results["prefix_validation_loss"]
    tables["The prefix's date format, chosen on validation data"] = pd.DataFrame(
        {"format": form, "validation loss": f"{loss:.4f}", "chosen": "yes" * (form == min(trials, key=trials.get))}
        for form, loss in trials.items()
    )
    return {title: table for title, table in tables.items() if not table.empty}
