"""A checkpoint's model card."""

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from .instants import format_period, format_time

MARKER = "<!-- hf_timestamp writes this card again on each save. Delete this line to keep your edits. -->"
_TEMPLATES = ("[More Information Needed]", "generated_from_trainer")  # of the cards that PEFT and the Trainer write
_MODES = {
    "ordinal": "no dates",
    "embedding": "a learned time embedding",
    "fixed_rotation": "RoPE angles that follow the date on a fixed schedule",
    "rotation": "learned RoPE angles",
    "both": "a learned time embedding and learned RoPE angles",
}
_SCORES = {"loss": "True dates", "loss_shuffled_dates": "Shuffled dates", "loss_time_unknown": "Time unknown"}
_SPLITS = {"heldout": "Held-out spans", "future": "Future"}


def _as_text(value: str) -> str:
    """Character references for whatever Markdown or HTML could read as markup."""
    return re.sub(r"[^A-Za-z0-9 ./-]", lambda found: f"&#{ord(found[0])};", value)


def is_replaceable(card: Path) -> bool:
    """Whether no person's writing would be lost."""
    return not card.exists() or any(mark.encode() in card.read_bytes() for mark in (MARKER, *_TEMPLATES))


def name_in_card(card: str, name: str) -> str:
    """The card, with its snippet loading `name`."""
    return re.sub(r'(?m)^repo = ".*"$', lambda _: "repo = " + json.dumps(name).replace("`", "\\u0060"), card, count=1)


def _snippet(config: Any) -> str:
    auto = next(name for name, path in config.auto_map.items() if path.endswith(f".{config.architectures[0]}"))
    time = f'"{format_time(sum(config.time_range_us) // 2)[:10]}"' if config.uses_time else "None"
    generates = config.task == "text-generation"
    result = "processor.decode(model.generate(**inputs, max_new_tokens=20)[0])" if generates else "model(**inputs)[0]"
    return f"""```python
from transformers import {auto}, AutoProcessor

repo = ""
model = {auto}.from_pretrained(repo, trust_remote_code=True)
processor = AutoProcessor.from_pretrained(repo, trust_remote_code=True)
inputs = processor(text="The news is", timestamps={time}, return_tensors="pt")
print({result})
```"""


def _results(scores: dict[str, dict[str, float]] | None) -> str:
    if not scores:
        return "None were measured for these weights."
    names = [name for name in _SCORES if name in next(iter(scores.values()))]
    rows = [["Split", *(_SCORES[name] for name in names), "Tokens"], ["---"] * (len(names) + 2)]
    rows += [[_SPLITS[split], *(f"{s[n]:.3f}" for n in names), f"{s['tokens']:,}"] for split, s in scores.items()]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"The loss in nats per token, on events of the training corpus that were not trained on.\n\n{table}"


def card_text(config: Any, name: str, scores: dict[str, dict[str, float]] | None = None) -> str:
    base, licence, adapter = config.base_model_name, config.base_model_license, config.adapter_base is not None
    metadata = ModelCardData(
        library_name="peft" if adapter else "transformers",
        pipeline_tag=config.task,
        tags=["hf_timestamp", "custom_code"],
        base_model=base,
        base_model_relation=base and ("adapter" if adapter else "finetune"),
        **licence,
    )
    facts = {
        "Base model": _as_text(base or f"A local {config.text_config.model_type} model"),
        "Its licence": _as_text(str(licence.get("license_name") or licence.get("license") or "Not stated")),
        "Mode": f"`{config.mode}`: {_MODES[config.mode]}",
        "Sources": f"{config.num_sources - 1:,}, named in `processor_config.json`" if config.num_sources else "None",
    }
    if config.generator:
        facts["Elapsed time"] = f"The `{config.generator}` generator"
    if config.unordered:
        facts["Context"] = "Unordered: each event is read alone, and the last one reads them all"
    limits = ["The base model's limits and licence apply. Loading runs the code in this repository."]
    if config.uses_time:
        facts["Time range"] = " to ".join(map(format_time, config.time_range_us))
        facts["Periods"] = ", ".join(map(format_period, config.cycles_seconds)) or "None"
        limits += [
            "Every call needs a time. Give `None` for one that is unknown.",
            "A date steers the model toward its corpus at that date. The base model may still know of later events.",
            "Nothing outside the time range was trained on.",
        ]
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# A language model with a time channel{', as an adapter' * adapter}",
        f"Made with hf_timestamp. It needs torch and transformers{', and peft' * adapter}.",
        "| | |\n|---|---|\n" + "\n".join(f"| {fact} | {value} |" for fact, value in facts.items()),
        f"## Use\n\n{_snippet(config)}",
        f"## Results\n\n{_results(scores)}",
        "## Limits\n\n" + "\n".join(f"- {limit}" for limit in limits),
        MARKER,
    ]
    return name_in_card("\n\n".join(parts) + "\n", name)


def write_card(folder: Any, config: Any, scores: dict[str, dict[str, float]] | None = None) -> None:
    if is_replaceable(path := Path(folder, "README.md")):
        path.write_text(card_text(config, Path(folder).resolve().name, scores), encoding="utf-8")
