"""A checkpoint's model card."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData
from yaml import YAMLError

from .instants import format_period, format_time

SEAL = "<!-- hf_timestamp writes this card again on each save, unless it has been edited. {} -->"
_SEAL = re.compile(SEAL.format("([0-9a-f]{16})"))
_FORMAT_1_SEAL = "<!-- hf_timestamp writes this card again on each save. Delete this line to keep your edits. -->"
# PEFT rewrites these in any card that it finds, just before an adapter is saved.
_PEFT_FOOTER = re.compile(r"\s*### Framework versions\s+(- PEFT \S+\s*)+\Z")
_PEFT_FIELDS = ("base_model", "tags")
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


def _digest(card: str) -> str:
    """Of all that a person could have edited."""
    parsed = ModelCard(card, ignore_metadata_errors=True)
    metadata = parsed.data.to_dict()
    if metadata.get("library_name") == "peft":
        metadata = {name: value for name, value in metadata.items() if name not in _PEFT_FIELDS}
    content = json.dumps(
        [metadata, _SEAL.sub("", _PEFT_FOOTER.sub("", parsed.text)).strip()], sort_keys=True, default=str
    )
    return hashlib.sha256(content.encode()).hexdigest()[:16]


def _sealed(card: str) -> str:
    return f"{_SEAL.sub('', card).rstrip()}\n\n{SEAL.format(_digest(card))}\n"


def _is_untouched(card: str) -> bool:
    try:
        return any(digest == _digest(card) for digest in _SEAL.findall(card))
    except (ValueError, YAMLError):  # only an edit can have broken its metadata
        return False


def is_replaceable(card: Path) -> bool:
    """Whether no person's writing would be lost: it is our card or PEFT's empty form, exactly as it was written."""
    if not card.exists():
        return True
    text = card.read_text(encoding="utf-8", errors="replace")
    if _PEFT_FOOTER.search(text) and ModelCard.from_template(ModelCardData()).text.strip() == _body(text):
        return True
    return _FORMAT_1_SEAL in text or _is_untouched(text)


def _body(card: str) -> str:
    """Without the metadata and PEFT's footer."""
    return _PEFT_FOOTER.sub("", card.partition("\n---\n")[2]).strip()


def name_in_card(card: str, name: str) -> str:
    """The card, with its snippet loading `name`."""
    line = "repo = " + json.dumps(name).replace("`", "\\u0060")
    named = re.sub(r'(?m)^repo = ".*"$', lambda _: line, card, count=1)
    return _sealed(named) if _is_untouched(card) else named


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
    return f"The loss in nats per token, on events that neither this run nor an earlier one trained on.\n\n{table}"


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
    ]
    return name_in_card(_sealed("\n\n".join(parts)), name)


def write_card(
    folder: Any, config: Any, scores: dict[str, dict[str, float]] | None = None, name: str | None = None
) -> None:
    """Leaves an edited card as it is. The snippet loads `name`, by default the folder's."""
    if is_replaceable(path := Path(folder, "README.md")):
        path.write_text(card_text(config, name or Path(folder).resolve().name, scores), encoding="utf-8")
