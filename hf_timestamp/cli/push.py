"""`hf-timestamp push`."""

from argparse import Namespace

from ..training.checkpoints import push_checkpoint


def run(options: Namespace) -> None:
    commit = push_checkpoint(
        options.checkpoint, options.repo_id, private=not options.public, merge=options.merge, revision=options.revision
    )
    print(f"Pushed: {commit.commit_url}")
