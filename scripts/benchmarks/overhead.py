"""What the time channel adds to a training step, to prefill and to a decoded token, in each mode."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForCausalLM

from hf_timestamp import TimelineDataset, add_timestamps, load_corpus
from hf_timestamp.modeling.configuration_timestamp import MODES
from hf_timestamp.training.loading import best_device

from .timing import in_turn, now

NEW_TOKENS = 12


class Clock:
    """Reads the time, and the time outside the backbone's linear layers and its optimiser.

    Those are the same work in every mode, and most of a call. On a shared machine, they vary by far more than 1%.
    """

    def __init__(self) -> None:
        self.shared = 0.0

    def enter(self, *args: Any) -> None:
        self.shared -= now()

    def leave(self, *args: Any) -> None:
        self.shared += now()

    def watch(self, model: Any) -> None:
        def after(module: Any, args: Any, output: torch.Tensor) -> None:
            self.leave()
            node = output.grad_fn
            while node is not None and "mm" not in node.name().lower():  # past the views, to the product
                node = node.next_functions[0][0]
            if node is not None:
                node.register_prehook(self.enter)
                node.register_hook(self.leave)

        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(self.enter)
                module.register_forward_hook(after)

    def read(self) -> np.ndarray:
        return now() - np.array([0, self.shared])

    def time(self, task: Callable[[], Any]) -> np.ndarray:
        started = self.read()
        task()
        return self.read() - started


def _step(model: Any, optimizers: list[torch.optim.Optimizer], inputs: dict[str, Any]) -> None:
    model(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def token_time(model: Any, inputs: dict[str, Any], clock: Clock, compiled: bool) -> np.ndarray:
    ticks = []

    def tick(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        ticks.append(clock.read())
        return scores

    settings = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "do_sample": False}
    settings |= {"cache_implementation": "static"} if compiled else {}  # on a GPU, generate then compiles
    model.generate(**inputs, **settings, logits_processor=[tick])
    return np.median(np.diff(ticks, axis=0), axis=0)


def _models(options: Namespace, corpus: Any) -> tuple[dict[str, Any], Any]:
    """The backbone, a second one as the control, and each mode. They share one copy of the weights."""
    dtype, device = torch.bfloat16 if options.bf16 else torch.float32, best_device()
    load = partial(AutoModelForCausalLM.from_pretrained, options.model, dtype=dtype)
    models = {"backbone": load().to(device), "backbone again": load()}
    weights = models["backbone"].state_dict(keep_vars=True)
    for mode in MODES:
        models[mode], processor = add_timestamps(
            options.model, mode, corpus=corpus, cycles=["day", "week", "year"], dtype=dtype
        )
        for parameter in models[mode].time_channel.parameters():
            parameter.data += 0.01 * torch.randn_like(parameter)
    for model in models.values():
        getattr(model, "backbone", model).load_state_dict(weights, assign=True, strict=False)
        model.to(device)
    return models, processor


def table(options: Namespace) -> pd.DataFrame:
    corpus, clock, found = load_corpus(options.data, **options.columns), Clock(), {}
    models, processor = _models(options, corpus)
    bare, contexts = models["backbone"], TimelineDataset(corpus, processor, max(options.tokens), dropout=0)
    examples = [contexts[n] for n in range(len(contexts) // 2, len(contexts))[:8]]
    row = {name: torch.from_numpy(np.concatenate([e[name] for e in examples]))[None] for name in examples[0]}
    row["attention_mask"] = torch.ones_like(row["input_ids"])

    def inputs(name: str, tokens: int) -> dict[str, Any]:
        keys = row if name in MODES else ["input_ids", "attention_mask"]
        return {key: row[key][:, :tokens].to(bare.device) for key in keys}

    adam = partial(torch.optim.AdamW, lr=0.0, fused=True)
    shared, splits = adam(bare.parameters()), bare.device.type == "cpu" and not options.compile
    own = {mode: [adam(weights)] for mode in MODES if (weights := list(models[mode].time_channel.parameters()))}
    if splits:  # a GPU would have to wait at each hook
        shared.register_step_pre_hook(clock.enter)
        shared.register_step_post_hook(clock.leave)
        for model in models.values():
            clock.watch(model)
    ready = {name: torch.compile(model) if options.compile else model for name, model in models.items()}

    def step(tokens: int, name: str) -> np.ndarray:
        return clock.time(partial(_step, ready[name].train(), [shared, *own.get(name, ())], inputs(name, tokens)))

    @torch.no_grad()
    def prefill(tokens: int, name: str) -> np.ndarray:
        return clock.time(partial(ready[name].eval(), **inputs(name, tokens), logits_to_keep=1, use_cache=True))

    kinds = {f"{task.__name__}, {n}": partial(task, n) for task in (step, prefill) for n in options.tokens}
    kinds["decoded token"] = lambda name: token_time(models[name].eval(), inputs(name, 16), clock, options.compile)
    for kind, task in kinds.items():
        with torch._dynamo.config.patch(recompile_limit=64):
            rounds = options.repeats * (1 if kind.startswith("step") else 2)
            runs = in_turn({name: partial(task, name) for name in models}, 1 + rounds)[1:]
        whole, outside = (runs.map(lambda run, part=part: run[part]).median() for part in (0, 1))
        cells = (whole / whole.backbone - 1).map("{:+.1%}".format)
        if splits:
            cells = ((outside - outside.backbone) / whole.backbone).map("{:+.1%}".format) + " (" + cells + ")"
        found[kind] = cells.to_dict() | {"backbone": f"{1000 * whole.backbone:,.0f} ms"}
    for mode in MODES:
        channel = models[mode].time_channel
        count = channel.num_values() - channel.source_table.weight.numel()
        found.setdefault("parameters", {})[mode] = f"{count / bare.num_parameters():+.2%}"
    return pd.DataFrame(found).fillna("")
