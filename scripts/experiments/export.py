"""How closely exports for 1863 and 2020 follow their model, on the addresses of those years, which it never saw."""

import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_timestamp import export_checkpoint, load_corpus
from hf_timestamp.modeling.hub import markdown_table
from hf_timestamp.settings import RunSettings
from hf_timestamp.training.comparison import Arm, ComparisonConfig, train_arm

from .dating import addresses, passages
from .jobs import Runner, scratch_arguments

YEARS, PASSAGES = ("1863", "2020"), 32
# As in each model's comparison: its `RunSettings`, and its training arguments.
MODELS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "EleutherAI/pythia-14m": (
        {"context_length": 256, "sampled_tokens": 4096},
        {"max_steps": 200, "learning_rate": 1e-4},
    ),
    "HuggingFaceTB/SmolLM2-135M": (
        {"context_length": 128, "lora_rank": 16},
        {"max_steps": 40, "learning_rate": 5e-4, "per_device_train_batch_size": 4},
    ),
}


@torch.no_grad()
def _score(model: Any, processor: Any, folder: Path, texts: list[str], year: str, wrong_year: str) -> dict[str, float]:
    stock = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    tokenizer, parts = AutoTokenizer.from_pretrained(folder), []
    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids
        logits = {
            "ours": model(**processor(text, year, return_tensors="pt")).logits,
            "wrong": model(**processor(text, wrong_year, return_tensors="pt")).logits,
            "export": stock(ids).logits,
        }
        log_p = {name: each[0, :-1].log_softmax(-1) for name, each in logits.items()}
        losses = {name: -each.gather(1, ids[0, 1:, None])[:, 0] for name, each in log_p.items()}
        parts.append(pd.DataFrame(losses | {"kl": (log_p["ours"].exp() * (log_p["ours"] - log_p["export"])).sum(-1)}))
    means = pd.concat(parts).astype(float).mean()
    gain = means["wrong"] - means["ours"]
    return {"kl": means["kl"], "gain": gain, "kept": (means["wrong"] - means["export"]) / gain}


def export_run(model: str, steps: int | None = None) -> dict[str, Any]:
    table = addresses()
    years = table.timestamp.dt.strftime("%Y")
    settings, training = MODELS[model]
    training = training | {"max_steps": steps or training["max_steps"]}
    with scratch_arguments(**training) as args, tempfile.TemporaryDirectory() as folder:
        config = ComparisonConfig(
            model, {"train": load_corpus(table[~years.isin(YEARS)])}, RunSettings(**settings), args
        )
        trainer, _ = train_arm(config, Arm(RunSettings.mode, sources=False), seed=0)
        trainer.save_model(f"{folder}/ours")
        exports = export_checkpoint(f"{folder}/ours", f"{folder}/stock", [f"{year}-07" for year in YEARS])
        results = {}
        for export, year, wrong_year in zip(exports, YEARS, YEARS[::-1], strict=True):
            texts = list(passages(table[years == year]).text[:PASSAGES])
            scores = _score(
                trainer.model.eval(), trainer.processing_class, export.folder, texts, f"{year}-07", wrong_year
            )
            results[year] = scores | {"printed": export.divergence}
    return results


def export_tables(runner: Runner) -> str:
    runs = runner.run(export_run, (({"model": model}, {"model": model}) for model in MODELS))
    rows = [
        [run["model"], year, *"{printed:.4f} {kl:.4f} {gain:.3f} {kept:.1%}".format(**run[year]).split()]
        for run in runs.to_dict("records")
        for year in YEARS
    ]
    return markdown_table(["model", "year", "printed KL", "held-out KL", "gain over the wrong year", "kept"], rows)
