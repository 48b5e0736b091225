"""`hf-timestamp evaluate`."""

import json
from argparse import Namespace

from ..training.finetune import score_checkpoint
from ..training.loading import saved_processor
from .common import print_scores, read_corpus


def run(options: Namespace) -> None:
    name = options.checkpoint or options.model
    corpus = read_corpus(options, saved_processor(name))
    scores = score_checkpoint(
        name, corpus, options.all, options.context_length, options.max_eval_contexts, options.seed
    )
    if options.json:
        print(json.dumps(scores))
    else:
        print_scores(scores)
