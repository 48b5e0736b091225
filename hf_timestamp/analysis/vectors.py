"""Texts as unit vectors. No date and no source goes into one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from accelerate.utils import send_to_device
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.preprocessing import normalize
from tqdm.auto import tqdm

from ..data.collator import TimestampPaddingCollator
from ..modeling.clock import UNKNOWN_TIME
from ..modeling.processing_timestamp import TimestampProcessor
from ..modeling.sources import UNKNOWN_SOURCE
from ..training.evaluation import fit_context
from ..training.scoring import evaluating, like_lengths
from .passages import Passage


def word_vectors(texts: Sequence[str]) -> tuple[sparse.csr_array, np.ndarray]:
    """Which words each text has, and the words. Nothing is fitted, so no text's vector depends on another text."""
    # A text with no word counts as one word, or its zero vector would lie nearest to every consensus.
    counter = CountVectorizer(binary=True, dtype=np.float64, token_pattern=r"\w+|^\W+$")
    return sparse.csr_array(normalize(counter.fit_transform(texts))), counter.get_feature_names_out()


def model_vectors(model: Any, processor: TimestampProcessor, texts: Sequence[str]) -> sparse.csr_array:
    """The mean of each text's last hidden states, with its time and source unknown."""
    owners, examples, length = [], [], fit_context(model, None)
    for number, tokens in enumerate(processor.tokenize(list(texts))):
        windows = Passage(processor, tokens or [processor.separator_id], [], length).examples(
            UNKNOWN_TIME, UNKNOWN_SOURCE
        )
        owners += [number] * len(windows)
        examples += windows
    collate, sums = TimestampPaddingCollator(processor), np.zeros((len(texts), 1))
    batches = like_lengths(np.arange(len(examples)), np.array([len(example["input_ids"]) for example in examples]))
    for indices in tqdm(batches, desc="Reading", leave=False, disable=None):
        batch = collate([{k: v for k, v in examples[index].items() if k != "labels"} for index in indices])
        with evaluating(model):
            states = model.get_decoder()(**send_to_device(batch, model.device), use_cache=False)[0].float().cpu()
        part = (states * batch["attention_mask"][..., None])[:, 1:].sum(1).numpy()  # the first token is no text
        sums = sums if sums.shape[1] == part.shape[1] else np.zeros((len(texts), part.shape[1]))
        np.add.at(sums, np.array(owners)[indices], part)
    return sparse.csr_array(normalize(sums))
