"""Uploads a checkpoint, and nothing else that lies in its folder."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from .cards import card_text, is_replaceable, name_in_card
from .configuration_timestamp import TimestampConfig

_WEIGHTS = ("model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors", "adapter_config.json")
_SETTINGS = ("config.json", "generation_config.json", "processor_config.json")
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt")
_TOKENIZER_EXTRAS = ("spiece.model", "special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/*")


def has_local_base(config: TimestampConfig) -> bool:
    return config.adapter_base is not None and os.path.isabs(config.adapter_base["name"])


def _contents(folder: Path, config: TimestampConfig, repo_id: str) -> dict[str, Path | bytes]:
    code = [path.name for path in Path(__file__).parent.glob("[a-z]*.py")]
    patterns = (*_WEIGHTS, *_SETTINGS, *_TOKENIZER, *_TOKENIZER_EXTRAS, *code)
    files: dict[str, Any] = {path.relative_to(folder).as_posix(): path for p in patterns for path in folder.glob(p)}
    card = folder / "README.md"
    text = card.read_text(encoding="utf-8") if card.exists() else ""
    if is_replaceable(card) and "hf_timestamp" not in text:
        text = card_text(config, repo_id)
    files["README.md"] = name_in_card(text, repo_id).encode()
    if "adapter_config.json" in files:
        adapter = json.loads(files["adapter_config.json"].read_bytes()) | {"base_model_name_or_path": repo_id}
        files["adapter_config.json"] = json.dumps(adapter, indent=2).encode()
    return files


def upload_checkpoint(
    folder: str | os.PathLike,
    repo_id: str,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    **commit_options: Any,
) -> Any:
    """One commit with the weights, code, processor and card. A new repository is private unless `private` is False."""
    folder, config = Path(folder), TimestampConfig.from_pretrained(folder)
    if has_local_base(config):
        raise ValueError("This adapter's base is a local folder, which nobody else has. `hf-timestamp push` merges it.")
    if not (folder / "processor_config.json").exists():
        raise ValueError(f"{folder} has no processor. Add it with processor.save_pretrained.")
    api = HfApi(token=token)
    repo_id = api.create_repo(repo_id, private=private is not False, exist_ok=True).repo_id
    if revision is not None and not revision.startswith("refs/pr"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    files = _contents(folder, config, repo_id)
    # Weights of another layout, left from an earlier push, would be loaded in place of these.
    stale = [name for name in api.list_repo_files(repo_id, revision=revision) if name not in files and "/" not in name]
    operations: list[Any] = [CommitOperationDelete(name) for name in stale if any(map(Path(name).match, _WEIGHTS))]
    operations += [CommitOperationAdd(name, content) for name, content in files.items()]
    message = commit_message or "Upload the model"
    return api.create_commit(repo_id, operations, commit_message=message, revision=revision, **commit_options)
