"""A `Trainer` that pushes checkpoints alone, while it goes on training."""

import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi
from transformers import Trainer

from ..modeling.hub import refuse_adapter_over_model, upload_checkpoint
from ..modeling.private_push import open_repository
from .checkpoints import copy_for_upload, push_checkpoint

logger = logging.getLogger(__name__)


class PushingTrainer(Trainer):
    """The stock Trainer uploads every file in its folder, and some hold local paths."""

    _upload: Future | None = None

    @cached_property
    def _uploader(self) -> ThreadPoolExecutor:
        """One thread, so that the uploads keep their order."""
        return ThreadPoolExecutor(1)

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        self.args.hub_private_repo = self.args.hub_private_repo is not False
        super().init_hf_repo(*args, **kwargs)
        if self.is_world_process_zero():  # what a push would refuse is refused before any training
            api = HfApi(token=self.args.hub_token)
            origin = self.model.origin
            open_repository(api, self.hub_model_id, self.args.hub_private_repo)
            if hasattr(self.model, "peft_config") and origin is not None and "revision" in origin.place:
                refuse_adapter_over_model(api, self.hub_model_id, self.args.hub_revision)

    def _destination(self) -> dict[str, Any]:
        return {
            "repo_id": self.hub_model_id or self.args.hub_model_id or Path(self.args.output_dir).absolute().name,
            "private": self.args.hub_private_repo,
            "token": self.args.hub_token,
            "revision": self.args.hub_revision,
        }

    def push_folder(self, folder: str | os.PathLike, commit_message: str | None, **options: Any) -> Any:
        """`push_checkpoint`, with the repository and the options of the training arguments."""
        if not self.is_world_process_zero():
            return None
        self._finish_current_push()
        options = self._destination() | {name: value for name, value in options.items() if value is not None}
        return push_checkpoint(folder, commit_message=commit_message, **options)

    def push_to_hub(self, commit_message: str | None = "End of training", blocking: bool = True, **options: Any) -> Any:
        self.save_model(_internal_call=True)
        return self.push_folder(self.args.output_dir, commit_message, **options)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        is_busy = self._upload is not None and not self._upload.done()
        if not self.is_world_process_zero() or self.args.hub_strategy == "end":
            return
        if is_busy and not self.args.hub_always_push:
            return
        copy = TemporaryDirectory()  # a later save may delete the checkpoint before it is up
        try:
            copy_for_upload(Path(checkpoint_folder), Path(copy.name), token=self.args.hub_token)
        except Exception as error:
            copy.cleanup()
            logger.warning(f"Step {self.state.global_step} is not pushed, and training goes on. {error}")
            return
        self._upload = self._uploader.submit(self._upload_copy, copy, self.state.global_step)

    def _upload_copy(self, copy: TemporaryDirectory, step: int) -> None:
        with copy as folder:
            try:
                upload_checkpoint(folder, commit_message=f"Training in progress, step {step}", **self._destination())
            except Exception as error:  # no failure of a push is worth the run
                logger.warning(f"The push of step {step} failed, and training goes on. {error}")

    def _finish_current_push(self) -> None:
        if self._upload is not None and not self._upload.done():
            logger.info("Waiting for the push of the last checkpoint.")
            self._upload.result()
