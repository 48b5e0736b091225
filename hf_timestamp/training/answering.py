"""What the experiments share in which a timeline ends in a question with a one-token answer."""

import tempfile
from typing import Any

from transformers import TrainingArguments

from ..modeling import TimestampProcessor
from .recipe import TRAINING_DEFAULTS
from .trainer import TIME_LEARNING_RATE, TimestampTrainer

MODEL = "EleutherAI/pythia-14m"
COLOURS = [" red", " blue", " green", " black", " white", " brown", " pink", " gold"]
BATCH = 32


def answered(processor: TimestampProcessor, *timelines: Any) -> list[dict[str, Any]]:
    """The processor's rows as examples, each scored on its last token alone."""
    rows = processor(*timelines)
    examples = [dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True)]
    return [e | {"labels": [-100] * (len(e["input_ids"]) - 1) + e["input_ids"][-1:]} for e in examples]


def fit_answers(
    model: Any,
    processor: TimestampProcessor,
    examples: list[Any],
    seed: int,
    rate: float,
    time_rate: float = TIME_LEARNING_RATE,
) -> TimestampTrainer:
    """Trains on each example once."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": BATCH, "learning_rate": rate, "seed": seed, "use_cpu": True}
        args = TrainingArguments(folder, **TRAINING_DEFAULTS | settings, save_strategy="no", logging_strategy="no")
        trainer = TimestampTrainer(
            model=model, args=args, train_dataset=examples, processing_class=processor, time_learning_rate=time_rate
        )
        trainer.train()
    return trainer
