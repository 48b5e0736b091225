"""Pushes a saved checkpoint to the Hub."""

import logging
import os
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import HFValidationError
from transformers import Trainer

from ..modeling import TimestampConfig
from ..modeling.cards import is_replaceable, write_card
from ..modeling.hub import has_local_base, refuse_adapter_over_model, upload_checkpoint
from ..modeling.privacy import open_repository
from .loading import is_converted, load_checkpoint
from .records import RESULTS_FILE, read_record, saving_to

logger = logging.getLogger(__name__)


def _merge(adapter: Path, folder: str) -> None:
    model, processor = load_checkpoint(adapter)
    with saving_to(folder):
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
    write_card(folder, model.config, read_record(adapter / RESULTS_FILE))
    if not is_replaceable(adapter / "README.md"):
        shutil.copy(adapter / "README.md", folder)


def push_checkpoint(
    folder: str | os.PathLike, repo_id: str, private: bool | None = None, merge: bool = False, **options: Any
) -> Any:
    """Uploads a folder's weights, code, processor and card, and changes nothing in it.

    Args:
        private: Unless this is False, a new repository is private and a public one is refused.
        merge: Uploads an adapter merged into its base. One whose base is a local folder is always merged.
        options: `token`, `revision`, `commit_message`, `commit_description` and `create_pr`.
    """
    if not Path(folder, "config.json").is_file() or not is_converted(folder):
        raise ValueError(f"{folder} is not a folder with a checkpoint of hf_timestamp.")
    config = TimestampConfig.from_pretrained(folder)
    with tempfile.TemporaryDirectory() as merged:
        if merge := has_local_base(config) or (merge and config.adapter_base is not None):
            logger.info("Merging the adapter into its base, for the upload.")
            _merge(Path(folder), merged)
        try:
            return upload_checkpoint(merged if merge else folder, repo_id, private, **options)
        except Exception as error:  # the HTTP client's errors share no base class across releases of huggingface_hub
            if type(error) in (ValueError, TypeError, HFValidationError):
                raise
            retry = ["hf-timestamp", "push", str(folder), repo_id, *["--public"] * (private is False)]
            retry += ["--merge"] * merge + (["--revision", options["revision"]] if options.get("revision") else [])
            raise OSError(
                f"The push failed: {error}\nThe checkpoint in {folder} is whole. Check the network and your login, "
                f"then retry with: {shlex.join(retry)}"
            ) from error


class PushingTrainer(Trainer):
    """Pushes checkpoints alone. The stock Trainer uploads every file in its folder, and some hold local paths."""

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        self.args.hub_private_repo = self.args.hub_private_repo is not False
        super().init_hf_repo(*args, **kwargs)
        if self.is_world_process_zero():  # what a push would refuse is refused before any training
            api, origin = HfApi(token=self.args.hub_token), self.model.origin
            open_repository(api, self.hub_model_id, self.args.hub_private_repo)
            if hasattr(self.model, "peft_config") and origin is not None and "revision" in origin.place:
                refuse_adapter_over_model(api, self.hub_model_id, self.args.hub_revision)

    def push_folder(self, folder: str | os.PathLike, commit_message: str | None, **options: Any) -> Any:
        if not self.is_world_process_zero():
            return None
        repo_id = self.hub_model_id or self.args.hub_model_id or Path(self.args.output_dir).absolute().name
        own = {"private": self.args.hub_private_repo, "token": self.args.hub_token, "revision": self.args.hub_revision}
        options = own | {name: value for name, value in options.items() if value is not None}
        return push_checkpoint(folder, repo_id, commit_message=commit_message, **options)

    def push_to_hub(self, commit_message: str | None = "End of training", blocking: bool = True, **options: Any) -> Any:
        self.save_model(_internal_call=True)
        return self.push_folder(self.args.output_dir, commit_message, **options)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.args.hub_strategy != "end":
            try:
                self.push_folder(checkpoint_folder, f"Training in progress, step {self.state.global_step}")
            except OSError as error:
                logger.warning(f"Training goes on. {error}")
