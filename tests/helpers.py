import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from hf_timestamp import add_timestamps

ROOT = Path(__file__).parent.parent
ONE_THREAD = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
MODES = ("ordinal", "embedding", "fixed_rotation", "rotation", "both")
TIME_MODES = MODES[1:]
RANGE = ("2000-01-01", "2020-01-01")

CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 256}
FAMILIES = {
    "llama": LLAMA | {"tie_word_embeddings": True},
    "gpt_neox": SIZES | {"intermediate_size": 48},  # partial RoPE, and a renamed output head
    "cohere": LLAMA,  # interleaved angles, and scaled logits
    "mixtral": LLAMA | {"num_local_experts": 2, "num_experts_per_tok": 1},  # weights that are fused on loading
    "gemma3_text": LLAMA
    | {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "llama4_text": LLAMA | {"head_dim": 16, "intermediate_size_mlp": 48, "num_local_experts": 2},  # complex RoPE
    "gpt2": SIZES | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},  # absolute positions
    "bloom": SIZES,  # ALiBi, so it cannot pack
    "falcon": SIZES,  # its layers never see extra keywords
}


def byte_tokenizer(bos):
    """One token a byte. Ids 0, 1 and 2 are padding, BOS and EOS."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def save_backbone(family, folder, **settings):
    torch.manual_seed(0)
    ids = {"vocab_size": 259, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    # Large weights make attention sharp, so that a wrong angle shows in the logits.
    config = AutoConfig.for_model(family, **FAMILIES[family] | ids | {"initializer_range": 0.2} | settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer(bos=family == "llama").save_pretrained(folder)


def shake(module, size=0.1):
    torch.manual_seed(1)
    for parameter in module.parameters():
        parameter.data += size * torch.randn_like(parameter)
    return module


def add_timestamps_with_weights(folder, mode, **options):
    torch.manual_seed(0)
    model, processor = add_timestamps(folder, mode, **{"time_range": RANGE, "sources": ["ann", "bo"]} | options)
    shake(model.time_channel)
    return model, processor


def posts(rows=240):
    """Posts whose wording changes in 2010."""
    rng = np.random.default_rng(0)
    times = pd.to_datetime(np.sort(rng.integers(946_684_800, 1_577_836_800, rows)), unit="s")
    texts = ["".join(rng.choice(list("abc" if time.year < 2010 else "xyz"), rng.integers(3, 12))) for time in times]
    return pd.DataFrame({"body": texts, "created_at": times, "author": rng.choice(["ann", "bo", "cy"], rows)})


def launch_two(script, flags):
    """Runs one of scripts/ in two processes, over gloo on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = "-m accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines 1 --mixed_precision no"
    launch += f" --dynamo_backend no --main_process_ip 127.0.0.1 --main_process_port {port}"
    command = [sys.executable, *launch.split(), ROOT / f"scripts/{script}.py", *flags]
    subprocess.run(command, env=os.environ | ONE_THREAD, check=True, timeout=300)


def us(text):
    return int(np.datetime64(text, "us").astype(np.int64))


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def gap(one, other):
    return (one - other).abs().max().item()
