"""Backbones of real sizes, a tokenizer and a corpus, none of which needs a download."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

LLAMAS = {
    "tiny": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_key_value_heads": 4},
    "1B": {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20, "num_key_value_heads": 4},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8},
}
VOCABULARIES = {"tiny": 2_000, "1B": 50_304, "8B": 128_256}


def save_random_llama(size: str, tokenizer: Any, folder: str | Path) -> str:
    """In bfloat16. The weights are drawn on the GPU if there is one, which is far faster."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    from hf_timestamp.training.loading import best_device

    config = LlamaConfig(vocab_size=max(VOCABULARIES[size], len(tokenizer)), **LLAMAS[size])
    torch.manual_seed(0)
    with best_device():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def word_tokenizer(size: str) -> Any:
    """One token for each of the words w2, w3 and so on."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<unk>", "</s>", *(f"w{number}" for number in range(2, VOCABULARIES[size]))]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>", eos_token="</s>")


def save_corpus(path: Path, events: int) -> str:
    """A Parquet file of texts of such words, by 20 sources over 20 years."""
    rng = np.random.default_rng(0)
    words = (rng.zipf(1.2, length) % 20_000 + 2 for length in rng.integers(10, 80, events))
    table = {
        "text": [" ".join(f"w{number}" for number in text) for text in words],
        "timestamp": pd.Timestamp("2005") + pd.to_timedelta(rng.random(events) * 20 * 365, unit="D"),
        "source": [f"writer {number}" for number in rng.integers(20, size=events)],
    }
    pd.DataFrame(table).to_parquet(path)
    return str(path)
