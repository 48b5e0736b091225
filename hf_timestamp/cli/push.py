"""`hf-timestamp push`."""

from argparse import Namespace

import torch

from ..training.checkpoints import push_checkpoint
from ..training.loading import inference_options
from .common import load_settings


def run(options: Namespace) -> None:
    commit = push_checkpoint(
        options.checkpoint,
        options.repo_id,
        private=not options.public,
        merge=options.merge,
        load_kwargs=inference_options(load_settings(options), torch.device("cpu")),
        revision=options.revision,
    )
    print(f"Pushed: {commit.commit_url}")
