"""Examples to batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate
from transformers import DataCollatorForLanguageModeling

from ..modeling.injection import COLUMNS
from ..modeling.processing_timestamp import Example, TimestampProcessor

MASK_PROBABILITY = 0.15


def _read(feature: Mapping[str, Any], processor: TimestampProcessor, *others: str) -> Example:
    """One example's columns, without its padding."""
    if processor.uses_time and "timestamps" not in feature:
        raise ValueError("An example has no `timestamps`. Make examples with the processor or TimelineDataset.")
    names = [name for name in ("input_ids", *COLUMNS, *others) if name in feature]
    example = {name: np.asarray(feature[name]) for name in names}
    real = np.asarray(feature.get("attention_mask", np.ones_like(example["input_ids"]))) != 0
    for name, values in example.items():
        if values.dtype.kind != "i" or values.shape[: real.ndim] != real.shape:
            raise ValueError(f"An example's `{name}` must hold one integer for each of its tokens.")
    if real.ndim > 1 and len(real) != 1:
        raise ValueError(f"An example holds {len(real)} rows. Give the collator one row for each example.")
    return {name: values[real].astype(np.int64) for name, values in example.items()}


@dataclass
class TimestampCollator:
    """Packs examples into rows, with no attention from one example to another, and adds the labels.

    Each example's `position_ids` start again at 0, which is how transformers keeps examples apart. An attention mask
    or a cache would switch that off, so a batch has neither; padding comes last, where no token attends to it.

    Args:
        max_length: The most tokens in a row; a longer example is refused. By default, the longest example's length.
        pack: Whether examples may share a row. They never do on a backbone that cannot keep them apart.
    """

    processor: TimestampProcessor
    max_length: int | None = None
    pack: bool = True

    def __call__(self, features: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if self.processor.encoder:
            raise ValueError("An encoder sees the next token, so it cannot predict it. Use TimestampPaddingCollator.")
        examples = [self._example(feature) for feature in features]
        lengths = [len(example["input_ids"]) for example in examples]
        limit = self.max_length or max(lengths)
        if max(lengths) > limit:
            raise ValueError(f"An example has {max(lengths)} tokens, but max_length is {limit}. Split or truncate it.")
        rows: list[list[Example]] = []
        used: list[int] = []
        for example, length in zip(examples, lengths, strict=True):
            roomy = (row for row, taken in enumerate(used) if taken + length <= limit)
            row = next(roomy, len(rows)) if self.pack and self.processor.can_pack else len(rows)
            if row == len(rows):
                rows.append([])
                used.append(0)
            rows[row].append(example)
            used[row] += length
        joined = [self._row(row, max(used)) for row in rows]
        return {name: torch.from_numpy(np.stack([r[name] for r in joined])) for name in joined[0]} | {
            "use_cache": False
        }

    def _example(self, feature: Mapping[str, Any]) -> Example:
        example = _read(feature, self.processor, "labels")
        if example.setdefault("labels", example["input_ids"].copy()).ndim == 1:  # not a row of labels for each event
            example["labels"][:1] = -100  # nothing of its own comes before the first token
        return example | {"position_ids": np.arange(len(example["input_ids"]))}

    def _row(self, examples: list[Example], width: int) -> Example:
        row = {name: np.concatenate([example[name] for example in examples]) for name in examples[0]}
        length, row = len(row["input_ids"]), self.processor.pad_example(row, width, "right")
        # The padding counts on from the last example, so a row with one example keeps the plain causal kernel.
        row["position_ids"][length:] = len(examples[-1]["input_ids"]) + np.arange(width - length)
        return row


@dataclass
class TimestampPaddingCollator:
    """Pads examples on the right, for a masked LM or a classifier. An example's `label` becomes the batch's `labels`.

    Args:
        mask_probability: If not 0, this share of the tokens is masked and scored, as in BERT.
    """

    processor: TimestampProcessor
    mask_probability: float = 0.0

    def __call__(self, features: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        examples = [_read(feature, self.processor) for feature in features]
        width = max(len(example["input_ids"]) for example in examples)
        examples = [e | {"attention_mask": np.ones_like(e["input_ids"])} for e in examples]
        batch = default_collate([self.processor.pad_example(example, width, "right") for example in examples])
        if self.mask_probability:
            masker = DataCollatorForLanguageModeling(self.processor.tokenizer, mlm_probability=self.mask_probability)
            batch["input_ids"], batch["labels"] = masker.torch_mask_tokens(batch["input_ids"])
        elif name := next((name for name in ("label", "labels") if name in features[0]), None):
            batch["labels"] = torch.tensor([np.asarray(feature[name]).tolist() for feature in features])
        return batch


def collator_for(task: str, processor: TimestampProcessor) -> TimestampCollator | TimestampPaddingCollator:
    if task in ("fill-mask", "text-classification"):
        return TimestampPaddingCollator(processor, MASK_PROBABILITY * (task == "fill-mask"))
    return TimestampCollator(processor)
