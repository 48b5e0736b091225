"""Training from a checkpoint: whether it keeps its past, and what the run has changed."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import datasets
import numpy as np
import torch
from torch import Tensor

from ..conversion.extend import known_times
from ..conversion.update import can_update, keeps_past, open_update
from ..data.splits import HELDOUT, TRAIN, divide_corpus
from ..data.store import corpus_times
from ..data.timelines import TimelineDataset
from ..modeling.configuration_timestamp import QUERY_EVENT, TimestampConfig
from ..modeling.integrations import active_channel
from ..modeling.time_parsing import format_time
from ..settings import SCORED_TOKENS, RunSettings
from .evaluation import evaluating, score_contexts, scored_sampling

logger = logging.getLogger(__name__)

OLD_TIMES = 5
OLD_TOKENS = 16


def plan_further_training(
    config: TimestampConfig, corpus: datasets.Dataset, asked: bool | None
) -> tuple[bool, datasets.Dataset]:
    """Whether the run keeps the past, and the events that it can learn. It says which way it goes, and why."""
    last_us, times = config.time_range_us[1], known_times(corpus)
    end = format_time(last_us)
    if not keeps_past(config, times, asked):
        message = "Training moves the weights that all dates share, so the past changes too."
        if asked is None and can_update(config) and (times > last_us).any():
            message = (
                f"{(times <= last_us).sum():,} of the events are no later than the model's range, which ends {end}. "
                f"{message} To leave them out and keep the past, add --past keep."
            )
        logger.warning(message)
        return False, corpus
    logger.info(f"Every date up to {end} stays as it is, and an update learns the later events.")
    is_later = corpus_times(corpus) > last_us
    if is_later.all():
        return True, corpus
    logger.warning(
        f"An update cannot learn the {(~is_later).sum():,} events that have no time or are no later than {end}, so "
        "they are left out. To learn them too, add --past change."
    )
    return True, divide_corpus(corpus, np.where(is_later, TRAIN, HELDOUT))["train"]


@contextmanager
def _without_open_update(model: Any) -> Iterator[None]:
    updates = active_channel(model).updates
    set_aside = [] if open_update(model) is None else [updates.pop(-1)]
    try:
        yield
    finally:
        if set_aside:
            updates.extend(set_aside)


class Change:
    """The model as a run finds it, to be compared with the model that the run leaves.

    Args:
        trainer: One that has not trained yet.
        splits: The run's. The loss is that of the held-out events, or of the training events if there are none.
        settings: The run's.
        old_range_us: The first and last time of the model that the run starts from.
    """

    def __init__(
        self, trainer: Any, splits: datasets.DatasetDict, settings: RunSettings, old_range_us: tuple[int, int]
    ) -> None:
        self.trainer = trainer
        self.is_unseen = len(splits["heldout"]) > 0
        self.contexts = TimelineDataset(
            splits["heldout" if self.is_unseen else "train"],
            trainer.processing_class,
            trainer.train_dataset.context_length,
            scored_sampling(settings.sampling),
            dropout=0,
        )
        scored_contexts = max(SCORED_TOKENS * len(self.contexts) // self.contexts.num_tokens, 1)
        self.max_contexts = settings.max_eval_contexts or scored_contexts
        first_us, last_us = old_range_us
        self.old_times = [first_us + (last_us - first_us) * step // (OLD_TIMES - 1) for step in range(OLD_TIMES)]
        with _without_open_update(trainer.model):
            self.loss_before, self.logits_before = self._measure()

    def _measure(self) -> tuple[float, Tensor]:
        """The loss on the new events, and the logits of one new text at times across the old range."""
        model = self.trainer.model
        input_ids = torch.tensor(self.contexts[0]["input_ids"][:OLD_TOKENS], device=model.device).repeat(OLD_TIMES, 1)
        inputs = {"timestamps": input_ids.new_tensor(self.old_times)[:, None].expand_as(input_ids)}
        if model.config.unordered:
            inputs["event_ids"] = torch.full_like(input_ids, QUERY_EVENT)
        with self.trainer.accelerator.autocast(), evaluating(model):
            loss = score_contexts(model, self.contexts, self.max_contexts, seed=0).loss.mean()
            return float(loss), model(input_ids=input_ids, use_cache=False, **inputs).logits.float().cpu()

    def measure(self) -> dict[str, float]:
        """The entry "further" of results.json."""
        loss, logits = self._measure()
        return {
            "loss_before": self.loss_before,
            "loss": loss,
            "is_unseen": self.is_unseen,
            "old_logit_change": (logits - self.logits_before).abs().max().item(),
        }
