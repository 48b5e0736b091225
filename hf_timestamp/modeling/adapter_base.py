"""Exactly which weights lie under an adapter: a Hub commit, a folder with a digest, or a copy that it carries."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import cached_file, extract_commit_hash

from .checkpoint_files import MODEL_WEIGHTS, file_digest, matching

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "token", "proxies", "revision", "subfolder")
OWN_BASE = "./base"  # in an adapter's folder, for weights that exist nowhere else
SAMPLED_VALUES = 64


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
    if not folder.is_absolute() or not folder.is_dir():
        return []
    return [folder / name for name in matching(sorted(os.listdir(folder)), MODEL_WEIGHTS)]


def _file_states(place: Mapping[str, str]) -> list[tuple[str, int, int]]:
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in _weight_files(place)]


def base_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those that lie under any adapter, by the names that they had before PEFT wrapped their layers."""
    wrapped = re.compile(r"\.(base_layer|original_module)(?=\.)")
    wrappers = tuple({f"{name[: found.start()]}." for name in weights if (found := wrapped.search(name))})
    kept = [name for name in weights if wrapped.search(name) or not name.startswith(wrappers)]
    return {wrapped.sub("", name): weights[name] for name in kept}


def _sample(weight: Tensor) -> Tensor | None:
    """A few values from all over a tensor, unless it is quantised, offloaded or sharded."""
    if type(weight) is not nn.Parameter or weight.is_meta or not weight.is_floating_point() or not weight.numel():
        return None
    return weight.detach().flatten()[:: max(weight.numel() // SAMPLED_VALUES, 1) | 1].to("cpu", copy=True)


@dataclass
class Origin:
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
    def of(cls, model: Any, name_or_path: Any, options: Mapping[str, Any]) -> "Origin":
        place = locate(name_or_path, options)
        samples = {name: _sample(weight) for name, weight in model.named_parameters()}
        # An adapter holds its own time channel, so it does not depend on the base's.
        samples = {name: sample for name, sample in samples.items() if "time_channel." not in name}
        return cls(place, _file_states(place), {name: sample for name, sample in samples.items() if sample is not None})

    @cached_property
    def pinned(self) -> dict[str, str]:
        """The place, with the `sha256` of its weight files if they are local."""
        if not self.file_states:
            return self.place
        digests = "".join(file_digest(path) for path in _weight_files(self.place))
        return self.place | {"sha256": hashlib.sha256(digests.encode()).hexdigest()}

    def still_holds(self, model: Any) -> bool:
        """Whether loading from the place again would give the weights under the model's adapter."""
        if _file_states(self.place) != self.file_states:
            return False
        if any(getattr(module, "merged_adapters", None) for module in model.modules()):
            return True  # the adapter itself is in the weights for now
        weights = base_weights(dict(model.named_parameters()))
        now = {name: _sample(weights[name]) for name in self.samples if name in weights}
        return all(found is None or torch.equal(found, self.samples[name].to(found)) for name, found in now.items())

    def require(self, expected: Mapping[str, str]) -> None:
        """Refuses weights that have changed since an adapter recorded them. Format 1 recorded nothing."""
        if expected["name"] != self.place["name"]:
            return
        changed_commit = self.place.get("revision") != expected.get("revision") and is_commit(expected.get("revision"))
        if changed_commit or ("sha256" in expected and expected["sha256"] != self.pinned.get("sha256")):
            raise ValueError(
                f"The weights in {expected['name']} have changed since this adapter was trained on them, so it would "
                "give wrong answers. Put the old weights back, or name their new place in `adapter_base` in the "
                "adapter's config.json."
            )


def is_commit(revision: str | None) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision or "") is not None
