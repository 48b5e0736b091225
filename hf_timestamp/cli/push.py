"""`hf-timestamp push`."""

from argparse import Namespace

from ..training.publishing import push_checkpoint


def run(options: Namespace) -> None:
    private = not options.public
    commit = push_checkpoint(options.checkpoint, options.repo_id, private, options.merge, revision=options.revision)
    print(f"Pushed: {commit.commit_url}")
