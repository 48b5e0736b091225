"""What the experiments share in which a timeline ends in a question with a one-token answer."""

from typing import Any

from hf_timestamp import TimestampProcessor, TimestampTrainer
from hf_timestamp.settings import RunSettings

from .jobs import scratch_arguments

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
    time_rate: float = RunSettings.time_learning_rate,
) -> TimestampTrainer:
    """Trains on each example once."""
    with scratch_arguments(per_device_train_batch_size=BATCH, learning_rate=rate, seed=seed, use_cpu=True) as args:
        trainer = TimestampTrainer(
            model=model, args=args, train_dataset=examples, processing_class=processor, time_learning_rate=time_rate
        )
        trainer.train()
    return trainer
