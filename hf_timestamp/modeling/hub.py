"""Uploads a checkpoint, and nothing else that lies in its folder."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from .cards import card_text, name_in_card
from .checkpoint_files import ADAPTER_CONFIG, MODEL_WEIGHTS, WEIGHTS, checkpoint_files, matching
from .configuration_timestamp import TimestampConfig
from .privacy import open_repository


def has_local_base(config: TimestampConfig) -> bool:
    base = config.adapter_base
    return base is not None and (os.path.isabs(base["name"]) or base["name"].startswith("./"))


def _contents(folder: Path, config: TimestampConfig, repo_id: str) -> dict[str, Path | bytes]:
    files: dict[str, Path | bytes] = {name: folder / name for name in checkpoint_files(folder)}
    card = folder / "README.md"
    text = card.read_text(encoding="utf-8") if card.exists() else card_text(config, repo_id)
    files["README.md"] = name_in_card(text, repo_id).encode()
    if ADAPTER_CONFIG in files:
        adapter = json.loads((folder / ADAPTER_CONFIG).read_bytes()) | {"base_model_name_or_path": repo_id}
        files[ADAPTER_CONFIG] = json.dumps(adapter, indent=2).encode()
    return files


def refuse_adapter_over_model(api: HfApi, repo_id: str, revision: str | None) -> None:
    """An adapter brings its own config.json, so it cannot share a repository with a whole model, such as its base."""
    has_revision = revision is not None and api.revision_exists(repo_id, revision)
    files = api.list_repo_files(repo_id, revision=revision if has_revision else None)
    if matching(files, MODEL_WEIGHTS):
        raise ValueError(
            f"{repo_id} holds a whole model, which an adapter would replace. Push the adapter to a repository of its "
            "own, or add --merge to upload it as a whole model."
        )


def upload_checkpoint(
    folder: str | os.PathLike,
    repo_id: str,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    **commit_options: Any,
) -> Any:
    """One commit with the weights, code, processor and card. A public repository needs `private=False`."""
    folder, config = Path(folder), TimestampConfig.from_pretrained(folder)
    if has_local_base(config):
        raise ValueError("This adapter's base is a local folder, which nobody else has. `hf-timestamp push` merges it.")
    if not (folder / "processor_config.json").exists():
        raise ValueError(f"{folder} has no processor. Add it with processor.save_pretrained.")
    api = HfApi(token=token)
    repo_id = open_repository(api, repo_id, private)
    if config.adapter_base is not None:
        refuse_adapter_over_model(api, repo_id, revision)
    if revision is not None and not revision.startswith("refs/pr"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    files = _contents(folder, config, repo_id)
    # Weights of another layout, left from an earlier push, would be loaded in place of these.
    stale = [name for name in matching(api.list_repo_files(repo_id, revision=revision), WEIGHTS) if name not in files]
    operations: list[Any] = [CommitOperationDelete(name) for name in stale]
    operations += [CommitOperationAdd(name, content) for name, content in files.items()]
    message = commit_message or "Upload the model"
    return api.create_commit(repo_id, operations, commit_message=message, revision=revision, **commit_options)
