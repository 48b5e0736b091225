"""Repositories are private by default, since a checkpoint lists its source names and shows its commonest words."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

PUSH_OPTIONS = ("private", "token", "commit_message", "create_pr", "revision")


def open_repository(api: HfApi, repo_id: str, private: bool | None) -> str:
    """Creates the repository if need be, and returns its full name. A public one needs `private=False`."""
    repo_id = api.create_repo(repo_id, private=private is not False, exist_ok=True).repo_id
    if private is not False and api.repo_info(repo_id).private is False:
        raise ValueError(
            f"{repo_id} is public, and a push would publish the model with its source names. Add --public "
            "(private=False in Python, or hub_private_repo=False in a Trainer), or choose a private repository."
        )
    return repo_id


class PrivateByDefault:
    """Puts `open_repository` before the two ways in which a model, a config or a processor pushes itself."""

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, **options: Any) -> Any:
        """As in transformers, but to a private repository unless `private=False`."""
        repo_id = open_repository(HfApi(token=options.get("token")), repo_id, private)
        return super().push_to_hub(repo_id, private=private is not False, **options)  # type: ignore[misc]

    def save_pretrained(self, save_directory: Any, *args: Any, push_to_hub: bool = False, **options: Any) -> Any:
        """As in transformers, but a push goes to a private repository unless `private=False`."""
        push_options = {name: options.pop(name) for name in PUSH_OPTIONS if name in options}
        repo_id = options.pop("repo_id", Path(save_directory).name)
        saved = super().save_pretrained(save_directory, *args, **options)  # type: ignore[misc]
        if push_to_hub and options.get("is_main_process", True):
            self.push_to_hub(repo_id, **push_options)
        return saved
