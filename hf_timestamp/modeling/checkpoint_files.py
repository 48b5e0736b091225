"""Which files make up a checkpoint, and exactly which of them a model's weights came from."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import cached_file, extract_commit_hash

CARD = "README.md"
LICENSE = "LICENSE"
ADAPTER_CONFIG = "adapter_config.json"
SAFETENSORS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
MODEL_WEIGHT_FILES = (*SAFETENSORS, "pytorch_model*.bin")  # of a whole model, ours or a stock one
WEIGHT_FILES = (*SAFETENSORS, "adapter_model.safetensors", ADAPTER_CONFIG)  # of a checkpoint or an adapter of ours
CONFIG_FILES = ("config.json", "generation_config.json", "processor_config.json")
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*",
)
CHECKPOINT_FILES = (*WEIGHT_FILES, *CONFIG_FILES, *TOKENIZER_FILES)

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token", "proxies", "revision", "subfolder")
SAMPLED_VALUES = 64


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """The file names that fit any of the glob patterns."""
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def find_files(folder: Path, patterns: Iterable[str]) -> set[str]:
    """The folder's files that fit any of the glob patterns, relative to it."""
    return {path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)}


def file_digest(path: str | os.PathLike) -> str:
    """A file's SHA-256, in hexadecimal."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _code_files(folder: Path) -> set[str]:
    """The modules that the folder's configs name, and those that they import. Each release has its own set."""
    references = []  # such as "modeling_timestamp.TimestampForCausalLM", perhaps after "someone/repository--"
    for name in find_files(folder, CONFIG_FILES):
        config = json.loads((folder / name).read_bytes())
        references += config.get("auto_map", {}).values()
        references += [pipeline["impl"] for pipeline in config.get("custom_pipelines", {}).values()]
    modules = find_files(folder, [f"{name.rpartition('--')[2].partition('.')[0]}.py" for name in references])
    return modules | {Path(path).name for module in modules for path in get_relative_import_files(folder / module)}


def checkpoint_files(folder: Path) -> list[str]:
    """The weights, configs, tokenizer and code, relative to the folder. The card is not among them."""
    return sorted(find_files(folder, CHECKPOINT_FILES) | _code_files(folder))


def hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `from_pretrained`'s options that say how to fetch a file."""
    return {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}


def locate(name_or_path: Any, options: Mapping[str, Any]) -> dict[str, str]:
    """The `name`, and any `subfolder`, that `from_pretrained` read. On the Hub, its `revision` is a commit."""
    place = {"subfolder": str(options["subfolder"])} if options.get("subfolder") else {}
    if os.path.isdir(name_or_path):
        return {"name": os.path.abspath(name_or_path)} | place
    commit = extract_commit_hash(cached_file(name_or_path, "config.json", **hub_options(options)), None)
    return {"name": str(name_or_path), "revision": commit} | place


def _weight_files(place: Mapping[str, str]) -> list[Path]:
    folder = Path(place["name"], place.get("subfolder", ""))
    if not folder.is_absolute():
        return []
    return [folder / name for name in sorted(find_files(folder, MODEL_WEIGHT_FILES))]


def _file_states(place: Mapping[str, str]) -> list[tuple[str, int, int]]:
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in _weight_files(place)]


def _sample(weight: Tensor) -> Tensor | None:
    """A few values from all over a tensor, unless it is quantised, offloaded or sharded."""
    if type(weight) is not nn.Parameter or weight.is_meta or not weight.is_floating_point() or not weight.numel():
        return None
    stride = max(weight.numel() // SAMPLED_VALUES, 1) | 1  # odd, so that it does not keep to one column
    return weight.detach().flatten()[::stride].to("cpu", copy=True)


@dataclass
class WeightsOrigin:
    """Where a model's weights were loaded from, with enough about them to tell whether they are still the same.

    Attributes:
        place: As `locate` gives it.
        file_states: The size and the time of each weight file, if they are local.
        samples: A few values of each tensor.
    """

    place: dict[str, str]
    file_states: list[tuple[str, int, int]]
    samples: dict[str, Tensor]

    @classmethod
    def record(cls, model: Any, name_or_path: Any, options: Mapping[str, Any]) -> Self:
        """That of a `model` that `from_pretrained` has just loaded from `name_or_path`, with those `options`."""
        place = locate(name_or_path, options)
        samples = {}
        for name, weight in model.named_parameters():
            # An adapter holds its own time channel, so it does not depend on the base's.
            if "time_channel." not in name and (sample := _sample(weight)) is not None:
                samples[name] = sample
        return cls(place, _file_states(place), samples)

    @cached_property
    def pinned(self) -> dict[str, str]:
        """The place, with the `sha256` of its weight files if they are local."""
        if not self.file_states:
            return self.place
        digests = "".join(file_digest(path) for path in _weight_files(self.place))
        return self.place | {"sha256": hashlib.sha256(digests.encode()).hexdigest()}

    def still_gives(self, weights: Mapping[str, Tensor]) -> bool:
        """Whether loading from the place again would give these weights."""
        if _file_states(self.place) != self.file_states:
            return False
        for name in self.samples.keys() & weights.keys():
            sample = _sample(weights[name])
            if sample is not None and not torch.equal(sample, self.samples[name].to(sample)):
                return False
        return True

    def require_unchanged(self, recorded: Mapping[str, str]) -> None:
        """Refuses weights that have changed since an adapter recorded them as `pinned`. Format 1 recorded nothing."""
        if recorded["name"] != self.place["name"]:
            return
        pins_commit = re.fullmatch("[0-9a-f]{40}", recorded.get("revision") or "") is not None
        changed_commit = pins_commit and self.place.get("revision") != recorded["revision"]
        changed_files = "sha256" in recorded and self.pinned.get("sha256") != recorded["sha256"]
        if changed_commit or changed_files:
            raise ValueError(
                f"The weights in {recorded['name']} have changed since this adapter was trained on them, so it would "
                "give wrong answers. Put the old weights back, or name their new place in `adapter_base` in the "
                "adapter's config.json."
            )
