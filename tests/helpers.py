import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    PreTrainedTokenizerFast,
    TrainingArguments,
)

from hf_timestamp import TimelineDataset, TimestampTrainer, add_timestamps
from hf_timestamp.cli.main import main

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
    "qwen2": LLAMA | {"tie_word_embeddings": True},
    "qwen3": LLAMA | {"head_dim": 16},
    "mistral": LLAMA,
    "phi": LLAMA,  # a bias in every layer
    "gemma2": LLAMA | {"head_dim": 16},  # capped logits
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
    for name, buffer in module.named_buffers():
        if name.endswith("log_ratios"):
            buffer += size * torch.randn_like(buffer)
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


def launch_two(script, flags, config=None, check=True):
    """Runs one of scripts/ in two processes, over gloo on loopback. `config` names one of scripts/accelerate/."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    kind = ["--multi_gpu"] if config is None else ["--config_file", ROOT / f"scripts/accelerate/{config}.yaml"]
    launch = "--num_processes 2 --num_machines 1 --mixed_precision no --dynamo_backend no"
    launch += f" --main_process_ip 127.0.0.1 --main_process_port {port}"
    command = [sys.executable, "-m", "accelerate.commands.launch", *kind, *launch.split()]
    environment = os.environ | ONE_THREAD | {"PYTHONPATH": str(ROOT / "tests")}
    return subprocess.run([*command, ROOT / f"scripts/{script}.py", *flags], env=environment, check=check, timeout=300)


def us(text):
    return int(np.datetime64(text, "us").astype(np.int64))


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def gap(one, other):
    return (one - other).abs().max().item()


def arguments(folder, **settings):
    quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    return TrainingArguments(str(folder), **quiet | {"max_steps": 4} | settings)


def trainer_for(model, processor, corpus, args, **options):
    contexts = TimelineDataset(corpus, processor, 32)
    return TimestampTrainer(model=model, args=args, train_dataset=contexts, processing_class=processor, **options)


def weights(folder):
    return load_file(folder / "model.safetensors")


def refusal(capsys, *argv):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, argv)))
    error = capsys.readouterr().err
    assert stop.value.code == 1 and "Traceback" not in error
    assert error.splitlines()[-1].startswith("hf-timestamp: error: ")
    return error.splitlines()[-1]


ROWS = {
    "text": [["first event", "second"], "short", ["a", "bb", "a third one"]],
    "timestamps": [["2001-01-01", "2003-05-06T07:00"], "2011-11-11", ["2004", None, "2019"]],
    "sources": [["ann", "bo"], "bo", "nobody"],
}


CASES = [("llama", mode) for mode in MODES] + [("gpt_neox", "both"), ("gemma3_text", "both")]
CASES += [("gpt2", "embedding"), ("bloom", "embedding")]


def row(processor, number, **options):
    return processor(**{name: values[number : number + 1] for name, values in ROWS.items()}, **options)


def logits(model, processor, time, source=None):
    return model(**processor("The state of the Union", time, source, return_tensors="pt")).logits


GENERATION = {"max_new_tokens": 6, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}


def generated(model, inputs, **options):
    torch.manual_seed(0)
    output = model.generate(**inputs, **GENERATION | options)
    return output.sequences, torch.stack(output.logits, dim=1)


ENCODERS = [("bert", "embedding"), ("roberta", "embedding"), ("modernbert", "embedding"), ("modernbert", "rotation")]


def save_encoder(family, folder):
    tokenizer = byte_tokenizer(bos=False)
    marks = [("<s>", 1), ("</s>", 2)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=marks)
    tokenizer.add_special_tokens({"pad_token": "<pad>", "mask_token": "<mask>"})
    tokenizer.save_pretrained(folder)
    ids = {"vocab_size": 260, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES, **ids, intermediate_size=48, initializer_range=0.2)
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    return tokenizer


def lora(**options):
    return LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": "all-linear", "r": 2} | options)


def saved_adapter(model, folder):
    model = get_peft_model(model, lora(init_lora_weights=False))
    shake(model.time_channel.modules_to_save)
    model.save_pretrained(folder)
    return model.eval()


def planted(period_days, shuffle=False):
    rng = np.random.default_rng(0)
    days = rng.random(1500) * 400
    words = np.where(rng.random(1500) < 0.5 + 0.4 * wave(days, period_days), "XYZ", "QRS")
    texts = [f"{''.join(rng.choice(list('abcdefghijk '), 3))} {word}" for word in words]
    times = pd.Timestamp("2020") + pd.to_timedelta(rng.permutation(days) if shuffle else days, unit="D")
    return pd.DataFrame({"text": texts, "timestamp": times})


CALL = {"text": ["The state", "of"], "timestamps": ["2003-12-08", None], "sources": "ann", "return_tensors": "pt"}


def wave(days, period):
    return np.sin(2 * np.pi * days / period)


CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " user? ", "timestamp": "2003", "source": "ann"},
    {"role": "assistant", "content": "user", "timestamp": "2015", "source": "bo"},
]
