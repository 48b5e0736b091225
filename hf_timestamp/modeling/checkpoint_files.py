"""Which of a folder's files belong to its checkpoint."""

import hashlib
import json
import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files

ADAPTER_CONFIG = "adapter_config.json"
SAFETENSORS = ("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json")
MODEL_WEIGHTS = (*SAFETENSORS, "pytorch_model*.bin")  # of a whole model, ours or a stock one
WEIGHTS = (*SAFETENSORS, "adapter_model.safetensors", ADAPTER_CONFIG)  # of a checkpoint or an adapter of ours
SETTINGS = ("config.json", "generation_config.json", "processor_config.json")
TOKENIZER = (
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


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def file_digest(path: str | os.PathLike) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _code_files(folder: Path) -> set[str]:
    """The modules that the folder's settings name, and those that they import. Each release has its own set."""
    classes = []
    for name in SETTINGS:
        if (folder / name).is_file():
            settings = json.loads((folder / name).read_bytes())
            classes += settings.get("auto_map", {}).values()
            classes += [pipeline["impl"] for pipeline in settings.get("custom_pipelines", {}).values()]
    modules = [folder / f"{name.rpartition('--')[2].partition('.')[0]}.py" for name in classes]
    modules = [path for path in modules if path.is_file()]
    imported = [Path(path) for module in modules for path in get_relative_import_files(module)]
    return {path.name for path in modules + imported}


def checkpoint_files(folder: Path) -> list[str]:
    """The weights, settings, tokenizer and code, relative to the folder. The card is not among them."""
    paths = [path for pattern in (*WEIGHTS, *SETTINGS, *TOKENIZER) for path in folder.glob(pattern)]
    return sorted({path.relative_to(folder).as_posix() for path in paths} | _code_files(folder))
