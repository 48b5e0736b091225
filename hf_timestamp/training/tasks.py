"""What a run predicts (text, chats, masked tokens, a class or labels), and the model and the examples for each."""

import os
from collections.abc import Sequence
from typing import Any

import datasets
from transformers import AutoConfig, TrainingArguments

from ..conversion.base_model import choose_task
from ..conversion.convert import add_timestamps
from ..conversion.trained_times import set_trained_spans, trained_spans
from ..data.chats import ChatDataset
from ..data.classes import ClassDataset, find_classes
from ..data.contexts import Contexts
from ..data.store import has_chats, reading_options
from ..data.timelines import TimelineDataset
from ..modeling.configuration_timestamp import TimestampConfig
from ..modeling.modeling_heads import TimestampForEventLabels
from ..modeling.processing_timestamp import TimestampProcessor
from ..settings import CHAT_CONTEXT_LENGTH, CONTEXT_LENGTH, RunSettings
from .loading import training_options

TEXT, MASKED, CLASSES, LABELS = "text-generation", "fill-mask", "text-classification", "token-classification"
TASKS = (TEXT, MASKED, CLASSES, LABELS)
LABEL_COLUMNS = {CLASSES: "label", LABELS: "labels"}  # of a corpus
LABEL_FLAGS = {CLASSES: "--label-column", LABELS: "--label-columns"}


def find_task(name: str | os.PathLike, corpus: datasets.Dataset) -> str:
    """The corpus's labels decide. Without any, the model goes on predicting what it did."""
    for task, column in LABEL_COLUMNS.items():
        if column in corpus.column_names:
            return task
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    task = config.task if isinstance(config, TimestampConfig) else choose_task(None, config, name)
    if task not in (TEXT, MASKED):
        flag = LABEL_FLAGS.get(task, LABEL_FLAGS[CLASSES])
        raise ValueError(
            f"{name} is a model for {task}, and predicts no text. Name what it should predict with {flag}."
        )
    if task == MASKED and has_chats(corpus):
        raise ValueError(f"{name} is a masked LM, and chats need a causal model.")
    return task


def find_labels(corpus: datasets.Dataset) -> list[str]:
    """The names of a corpus's classes, or of its yes-or-no labels. There may be none."""
    if "label" in corpus.column_names:
        return find_classes(corpus)
    return reading_options(corpus)["columns"].get("labels", [])


def model_labels(model: Any) -> list[str]:
    """The same of a model."""
    names = model.config.id2label if model.config.task in LABEL_COLUMNS else {}
    return [names[number] for number in range(len(names))]


def new_classifier_options(classes: Sequence[str]) -> dict[str, Any]:
    """The arguments of `from_pretrained` for a head with these classes."""
    return {
        "id2label": dict(enumerate(classes)),
        "label2id": {name: number for number, name in enumerate(classes)},
        "problem_type": "single_label_classification",
        "ignore_mismatched_sizes": True,
    }


def with_event_labels(model: Any, labels: Sequence[str]) -> Any:
    """A causal model under a new head for these labels, with its record of what it was trained on."""
    spans = trained_spans(model)
    labeller = TimestampForEventLabels.from_language_model(model, labels)
    set_trained_spans(labeller, spans)
    return labeller


def convert_model(
    name: str,
    corpus: datasets.Dataset,
    labels: Sequence[str],
    settings: RunSettings,
    args: TrainingArguments,
    **conversion: Any,
) -> tuple[Any, TimestampProcessor]:
    """`add_timestamps` as the commands call it, with a head for any `labels`. `conversion` outranks the `settings`."""
    task = find_task(name, corpus)
    arguments = settings.conversion_arguments() | training_options(settings, args) | conversion
    if task == CLASSES:
        arguments |= new_classifier_options(labels)
    model, processor = add_timestamps(
        name, corpus=corpus, task=TEXT if task == LABELS else task, start_token=True, **arguments
    )
    return with_event_labels(model, labels) if task == LABELS else model, processor


def fit_context_length(model: Any, context_length: int | None, default: int = CONTEXT_LENGTH) -> int:
    """The context length to use, which is never more than the backbone has positions for."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    if limit <= 0:  # it has none
        return context_length or default
    if context_length is not None and context_length > limit:
        raise ValueError(f"The context length is {context_length}, but this model has only {limit} positions.")
    return context_length or min(default, limit)


def make_contexts(
    model: Any,
    processor: TimestampProcessor,
    corpus: datasets.Dataset,
    context_length: int | None,
    sampling: str,
    **options: Any,
) -> Contexts:
    """The examples that this model takes. The `options` are the last three of `TimelineDataset`."""
    task = model.config.task
    if task in LABEL_COLUMNS and LABEL_COLUMNS[task] not in corpus.column_names:
        raise ValueError(f"This is a model for {task}. Name the right answers with {LABEL_FLAGS[task]}.")
    if task != LABELS and "labels" in corpus.column_names:
        raise ValueError(f"This is a model for {task}, which has no yes-or-no labels. Leave out --label-columns.")
    if task == LABELS and (named := find_labels(corpus)) and named != model_labels(model):
        raise ValueError(f"The model's labels are {model_labels(model)}. Give those to --label-columns, in that order.")
    if has_chats(corpus):
        return ChatDataset(corpus, processor, fit_context_length(model, context_length, CHAT_CONTEXT_LENGTH), **options)
    context_length = fit_context_length(model, context_length)
    if task == CLASSES:
        return ClassDataset(corpus, processor, model_labels(model), context_length, **options)
    return TimelineDataset(corpus, processor, context_length, sampling, **options)
