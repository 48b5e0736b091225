"""The peak memory of `train --lora` beside plain PEFT's on the same batches, and whether the adapter then merges."""

import tempfile
from argparse import Namespace
from functools import wraps
from typing import Any
from unittest.mock import patch

import pandas as pd

from .timing import in_fresh_process, now, peak_mb, use_huge_pages
from .training import train_command

BASES = {"bfloat16": ["--dtype", "bfloat16"], "4-bit": ["--load-in-4bit"]}
STEPS = 2


def _ours(options: Namespace, base: str, folder: str) -> dict[str, Any]:
    """The whole command: it converts, starts the channel, trains, saves and scores."""
    use_huge_pages()
    from hf_timestamp import TimestampTrainer

    batches, run, step = [], {}, TimestampTrainer.training_step

    @wraps(step)
    def noting(trainer: Any, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        batches.append({name: inputs[name].tolist() for name in ("input_ids", "position_ids", "labels")})
        run.update(checkpointing=trainer.args.gradient_checkpointing, bf16=trainer.args.bf16, dtype=trainer.model.dtype)
        started = now()
        loss = step(trainer, model, inputs, *args, **kwargs)
        run["seconds"] = now() - started
        return loss

    flags = f"--lora --max-steps {STEPS} --warmup-steps 0 --context-length {options.context_length}"
    with patch.object(TimestampTrainer, "training_step", noting):
        train_command(options, folder, "ours", *flags.split(), "--max-eval-contexts", "1", *BASES[base])
    return run | {"batches": batches, "peak": peak_mb()}


def _plain(options: Namespace, base: str, ours: dict[str, Any]) -> float:
    """The same adapter, precision and checkpointing, in a bare loop with no Trainer and no time."""
    use_huge_pages()
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    loading = {"dtype": ours["dtype"], "device_map": {"": device}}
    if base == "4-bit":
        form = {
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": ours["dtype"],
        }
        loading["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **form)
    model = AutoModelForCausalLM.from_pretrained(options.model, **loading)
    if ours["checkpointing"]:
        model.activation_checkpointing_enable()
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=16)).train()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)
    for batch in ours["batches"]:
        with torch.autocast(device.type, torch.bfloat16, enabled=ours["bf16"]):
            loss = model(
                **{name: torch.tensor(rows, device=device) for name, rows in batch.items()}, use_cache=False
            ).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return peak_mb()


def _merge_error(folder: str, ours: dict[str, Any]) -> float:
    """How far merging the reloaded adapter moves the logits, as a share of how far the adapter itself does."""
    import torch

    from hf_timestamp.training.checkpoints import load_checkpoint
    from hf_timestamp.training.loading import best_device

    model, _ = load_checkpoint(folder, merge=False, dtype=torch.float32, device_map={"": best_device()})
    ids = torch.tensor(ours["batches"][0]["input_ids"], device=model.device)[:1, :16]
    inputs = {"input_ids": ids, "timestamps": torch.full_like(ids, sum(model.config.time_range_us) // 2)}
    with torch.no_grad():
        adapted = model.eval()(**inputs).logits
        with model.disable_adapter():
            plain = model(**inputs).logits
        merged = model.merge_and_unload()(**inputs).logits
    return ((merged - adapted).norm() / (plain - adapted).norm()).item()


def table(options: Namespace) -> pd.DataFrame:
    rows = {}
    for base in options.bases:
        with tempfile.TemporaryDirectory() as folder:
            ours = in_fresh_process(_ours, options, base, folder)
            rows[base] = {"our peak MB": round(ours["peak"]), "last step, s": round(ours["seconds"], 2)}
            if not options.ours_only:
                plain = in_fresh_process(_plain, options, base, ours)
                rows[base] |= {"plain PEFT's": round(plain), "ratio": round(ours["peak"] / plain, 3)}
                rows[base]["merge error"] = f"{in_fresh_process(_merge_error, folder, ours):.0e}"
    return pd.DataFrame.from_dict(rows, orient="index")
