"""What the time channel adds to a training step, to prefill and to a decoded token, in each mode."""

from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForCausalLM, CompileConfig

from hf_timestamp import TimelineDataset, add_timestamps, load_corpus
from hf_timestamp.modeling.configuration_timestamp import MODES
from hf_timestamp.training.loading import best_device

from .timing import in_turn, now, seconds

NEW_TOKENS = 16


def _step(model: Any, optimizer: torch.optim.Optimizer, inputs: dict[str, Any]) -> float:
    def run() -> None:
        model.train()(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return seconds(run)


@torch.no_grad()
def _prefill(model: Any, inputs: dict[str, Any]) -> float:
    return seconds(partial(model.eval(), **inputs, logits_to_keep=1, use_cache=True))


def _token(model: Any, inputs: dict[str, Any], settings: dict[str, Any]) -> float:
    ticks = []

    def tick(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        ticks.append(now())
        return scores

    lengths = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "do_sample": False}
    model.eval().generate(**inputs, **lengths, **settings, logits_processor=[tick])
    return float(np.median(np.diff(ticks)))


def table(options: Namespace) -> pd.DataFrame:
    corpus, device = load_corpus(options.data, **options.columns), best_device()
    dtype = torch.bfloat16 if options.bf16 else torch.float32
    bare = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    models, weights = {"backbone": bare, "backbone again": bare}, bare.state_dict(keep_vars=True)
    for mode in MODES:
        model, processor = add_timestamps(
            options.model, mode, corpus=corpus, cycles=["day", "week", "year"], dtype=dtype
        )
        # All share one copy of the weights, since where those lie in memory is worth a per cent by itself.
        model.backbone.load_state_dict(weights, assign=True, strict=False)
        for parameter in model.to(device).time_channel.parameters():
            parameter.data += 0.01 * torch.randn_like(parameter)
        models[mode] = model
    contexts = TimelineDataset(corpus, processor, max(options.tokens), dropout=0)
    examples = [contexts[n] for n in range(len(contexts) // 2, min(len(contexts) // 2 + 8, len(contexts)))]
    row = {name: torch.from_numpy(np.concatenate([e[name] for e in examples]))[None].to(device) for name in examples[0]}

    def inputs(model: Any, tokens: int) -> dict[str, Any]:
        names = ["input_ids"] if model is bare else row
        return {name: row[name][:, :tokens] for name in names} | {
            "attention_mask": row["input_ids"][:, :tokens] * 0 + 1
        }

    optimizers = {m: torch.optim.AdamW(m.parameters(), lr=0.0, fused=True) for m in models.values()}
    for optimizer in optimizers.values():
        optimizer.state = optimizers[bare].state
    ready = {model: torch.compile(model) if options.compile else model for model in optimizers}
    static = {"cache_implementation": "static", "compile_config": CompileConfig()} if options.compile else {}
    kinds = {}
    for n in options.tokens:
        kinds[f"step, {n} tokens"] = 1, lambda m, n=n: _step(ready[m], optimizers[m], inputs(m, n))
        kinds[f"prefill, {n} tokens"] = 2, lambda m, n=n: _prefill(ready[m], inputs(m, n))
    kinds["decoded token"] = 2, lambda m: _token(m, inputs(m, min(options.tokens)), static)

    found = {}
    for kind, (factor, task) in kinds.items():
        tasks = {name: partial(task, model) for name, model in models.items()}
        times = in_turn(tasks, factor * options.repeats + 1)[1:].median()
        found[kind] = (times / times.backbone - 1).map("{:+.1%}".format).to_dict()
        found[kind]["backbone"] = f"{1000 * times.backbone:,.1f} ms"
    added = {m: models[m].time_channel.named_parameters() for m in MODES}
    counts = {mode: sum(p.numel() for name, p in added[mode] if "source_table" not in name) for mode in MODES}
    found["parameters"] = {mode: f"{count / bare.num_parameters():+.3%}" for mode, count in counts.items()}
    return pd.DataFrame(found).fillna("")
