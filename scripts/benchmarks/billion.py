"""A backbone of about a billion parameters that needs no download."""

BILLION = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20, "num_key_value_heads": 4}


def save_random_billion(tokenizer_name: str, folder: str) -> str:
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **BILLION)).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
