"""A copy of a model with only the tokens that a corpus needs, so that an exact softmax is cheap."""

import json
from collections.abc import Iterable

import torch
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast


def save_with_small_vocabulary(name: str, texts: Iterable[str], folder: str) -> None:
    """Keeps the texts' tokens and every part of one, so a BPE tokenizer still cuts the texts as it did."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    used = {token for text in set(texts) for token in tokenizer.tokenize(text)}
    parts = {token[start:end] for token in used for end in range(len(token) + 1) for start in range(end)}
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    old_ids = rules["model"]["vocab"]
    kept = sorted(parts & old_ids.keys() | {tokenizer.eos_token}, key=old_ids.get)
    new_ids = {token: number for number, token in enumerate(kept)}
    merges = [pair for pair in rules["model"]["merges"] if "".join(pair) in new_ids]
    rules["model"] |= {"vocab": new_ids, "merges": merges}
    rules |= {"added_tokens": [], "post_processor": None}
    small = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(rules)), eos_token=tokenizer.eos_token
    )
    small.save_pretrained(folder)

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    rows = [layer.weight.data[[old_ids[token] for token in kept]] for layer in layers]
    model.resize_token_embeddings(len(kept))
    model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data = rows
    model.config.bos_token_id = model.config.eos_token_id = small.eos_token_id
    model.save_pretrained(folder)
