"""Tries every causal-LM family of the installed transformers, tiny and with non-zero time weights.

It writes the support table, and fails if conversion accepts a family that then gives a wrong result.
"""

import argparse
import copy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from tiny_configs import VOCABULARY, tiny_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hf_timestamp import TimestampConfig
from hf_timestamp.conversion.channel_check import perturbed
from hf_timestamp.conversion.convert import wrap_backbone
from hf_timestamp.training.output_folder import read_record, write_record

MODES = ("embedding", "rotation")
RANGE_US, LENGTH, PADDING = 10**15, 12, 3
IDS = torch.randint(10, VOCABULARY // 2, (1, LENGTH), generator=torch.Generator().manual_seed(1))
TIMES = (torch.arange(LENGTH) // 4 * (RANGE_US // 3))[None]
DATED = {"timestamps": TIMES, "source_ids": TIMES % 7 % 3}


def _same(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((found - expected).abs().max() <= 2e-3 * expected.std())


def padding(model: torch.nn.Module, inputs: dict) -> bool:
    padded = {name: torch.nn.functional.pad(values, (PADDING, 0)) for name, values in inputs.items()}
    return _same(_decode(model, padded)[1], _decode(model, inputs)[1])


def caching(model: torch.nn.Module, inputs: dict) -> bool:
    ids, logits = _decode(model, inputs)
    longer = {name: values[:, torch.arange(ids.shape[1]).clamp(max=LENGTH - 1)] for name, values in inputs.items()}
    return _same(logits, model(**longer | {"input_ids": ids}).logits[:, LENGTH - 1 : -1])


def saving(model: torch.nn.Module, inputs: dict) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return _same(type(model).from_pretrained(folder)(**inputs).logits, model(**inputs).logits)


def _decode(model: torch.nn.Module, inputs: dict) -> tuple[torch.Tensor, torch.Tensor]:
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "suppress_tokens": [0], "do_sample": False}
    output = model.generate(**inputs, **settings, output_logits=True, return_dict_in_generate=True)
    return output.sequences, torch.stack(output.logits, dim=1)


def _passes(check: Callable[..., bool], model: torch.nn.Module, inputs: dict) -> bool:
    try:
        return check(model, inputs)
    except Exception:
        return False


@torch.no_grad()
def try_mode(backbone: torch.nn.Module, mode: str) -> str:
    """ "yes", "refused: ..." or "WRONG: ...". A check that the bare backbone fails too is not held against time."""
    config = TimestampConfig(mode=mode, range_us=RANGE_US, knots_us=[0, RANGE_US], num_sources=3, encoding_dim=16)
    try:
        model, _ = wrap_backbone(copy.deepcopy(backbone), config, lexicon_size=50)
    except ValueError as error:
        return f"refused: {error}"
    plain = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
    faults = [] if _same(model(**plain, **DATED).logits, backbone(**plain).logits) else ["identity"]
    with perturbed(model.time_channel):
        with torch.enable_grad():
            model.train()(**plain, **DATED).logits.square().mean().backward()
        model.eval()
        faults += [name for name, p in model.time_channel.named_parameters() if p.grad is None or not p.grad.any()]
        for check in (padding, caching, saving):
            if not _passes(check, model, plain | DATED) and _passes(check, backbone, plain):
                faults.append(check.__name__)
    return f"WRONG: {', '.join(faults)}" if faults else "yes"


def try_family(family: str) -> dict[str, str]:
    try:
        backbone = tiny_model(family)
        with torch.no_grad():
            assert backbone(input_ids=IDS).logits.isfinite().all()
    except Exception as error:
        return dict.fromkeys(MODES, f"not built: {type(error).__name__}: {error}")
    return {mode: try_mode(backbone, mode) for mode in MODES}


def support_page(results: dict[str, dict[str, str]]) -> str:
    groups: dict[tuple[str, ...], list[str]] = {}
    for family, result in results.items():
        groups.setdefault(tuple(result[mode].partition(":")[0] for mode in MODES), []).append(f"`{family}`")
    counts = [sum(result[mode] == "yes" for result in results.values()) for mode in MODES]
    rows = [f"| {' | '.join(key)} | {len(names)} | {', '.join(names)} |" for key, names in sorted(groups.items())[::-1]]
    return f"""# Supported families

Of the {len(results)} causal-LM families in transformers {transformers.__version__}, {counts[0]} take `embedding` and \
{counts[1]} take `rotation`.
`python scripts/families.py` writes this page, from tiny random models on a CPU. A multimodal family is tried as its
text model.

- **yes**: conversion changes no logit. With non-zero time weights, every time parameter gets a gradient; and left
  padding, cached generation and saving change nothing, wherever that holds for the bare backbone.
- **refused**: `add_timestamps` raises an error that names the cause.
- **not built**: the script cannot make a tiny model of this family. Conversion still checks a real one.

| `embedding` | `rotation` | Count | Families |
|---|---|---|---|
""" + "".join(f"{row}\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", type=Path, default=Path(__file__).parent.parent / "docs/families.md")
    parser.add_argument("--resume", type=Path, help="a JSON file that keeps each family's result")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    results = (options.resume and read_record(options.resume)) or {}
    for family in sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - set(results)):
        results[family] = try_family(family)
        print(family, {mode: result[:200] for mode, result in results[family].items()}, flush=True)
        if options.resume:
            write_record(options.resume, results)
    options.page.write_text(support_page(dict(sorted(results.items()))), encoding="utf-8")
    if wrong := [family for family, result in results.items() if any(r.startswith("WRONG") for r in result.values())]:
        sys.exit(f"Accepted, but wrong: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
