"""The flags that say how a model is loaded, and what the commands make of the machine."""

import json
from argparse import Namespace
from functools import wraps

import pytest
import torch
from helpers import close, gap, logits, refusal
from transformers import TrainingArguments

from hf_timestamp import TimestampForCausalLM
from hf_timestamp.cli.main import COMMANDS, build_parser, main
from hf_timestamp.cli.train import read_training_arguments
from hf_timestamp.settings import LoadSettings, RunSettings
from hf_timestamp.training.checkpoints import load_checkpoint, load_for_inference
from hf_timestamp.training.loading import inference_options, training_options


@pytest.fixture
def train(backbone, posts_csv, tmp_path):
    flags = "--context-length 32 --max-steps 3 --learning-rate 0.01 --mode both"
    return ["train", "--model", backbone(), "--data", posts_csv, "--output-dir", str(tmp_path / "run"), *flags.split()]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_takes_the_flags(command, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args([command, "--help"])
    shown = capsys.readouterr().out
    assert all(flag in shown for flag in ("--dtype", "--load-in-4bit", "--attn-implementation"))


@pytest.mark.parametrize("flags", ["--dtype bfloat16", "--load-in-4bit", "--load-in-4bit --dtype bfloat16"])
def test_an_adapter_on_a_narrow_base_trains_reloads_and_merges(train, posts_csv, tmp_path, capsys, flags):
    folder = tmp_path / "run"
    main([*train, "--lora", "--attn-implementation", "eager", *flags.split()])
    trained = json.loads((folder / "results.json").read_text())["heldout"]
    capsys.readouterr()
    main(["evaluate", str(folder), "--data", posts_csv, "--json", "--attn-implementation", "eager", *flags.split()])
    assert json.loads(capsys.readouterr().out)["heldout"] == pytest.approx(trained, abs=1e-5)

    model, processor = load_for_inference(folder, LoadSettings(dtype="float32"))
    merged = load_checkpoint(folder)[0]
    assert merged.dtype == (torch.bfloat16 if "bfloat16" in flags else torch.float32)
    assert {weight.dtype for weight in merged.time_channel.parameters()} == {torch.float32}
    expected = logits(model, processor, "2005")
    close(logits(merged, processor, "2005").float(), expected, 0.3)
    assert gap(expected, logits(model, processor, "2015")) > 0.6

    for command in ("generate --time 2005 --max-new-tokens 2", "date --text abc", "inspect"):
        main([*command.split(), "--model", str(folder), *flags.split()])
    main([*train, "--model", str(folder), "--output-dir", str(tmp_path / "further"), "--lora", *flags.split()])


def test_the_commands_load_as_they_are_told(train, tmp_path, monkeypatch):
    seen = set()
    forward = TimestampForCausalLM.forward

    def note(model, *args, **kwargs):
        layer = model.base_model.layers[0].mlp.up_proj
        seen.add((model.dtype, model.base_model.config._attn_implementation, layer.weight.dtype))
        return forward(model, *args, **kwargs)

    monkeypatch.setattr(TimestampForCausalLM, "forward", wraps(forward)(note))
    flags = "--dtype bfloat16 --load-in-4bit --attn-implementation eager".split()
    main([*train, "--lora", *flags])
    main(["generate", str(tmp_path / "run"), "--time", "2005", "--max-new-tokens", "2", *flags])
    assert seen == {(torch.bfloat16, "eager", torch.uint8)}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load-in-4bit", "Add --lora"),
        ("--dtype float16", "give --fp16"),
        ("--attn-implementation flash_attention_2", "needs half precision"),
        ("--deepspeed config.json", "DeepSpeed is not supported"),
    ],
)
def test_what_cannot_train_is_refused_in_a_line(train, capsys, flags, message):
    assert message in refusal(capsys, *train, *flags.split())


@pytest.mark.parametrize(
    ("has_bfloat16", "settings", "dtype"),
    [
        (True, {"lora_rank": 8}, "bfloat16"),
        (True, {"freeze_backbone": True}, "bfloat16"),
        (True, {"lora_rank": 8, "dtype": "float32"}, "float32"),
        (True, {}, "float32"),
        (False, {"lora_rank": 8}, "float32"),
    ],
)
def test_a_frozen_base_is_bfloat16_on_a_gpu_that_has_it(monkeypatch, has_bfloat16, settings, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    device = torch.device("cuda", 1)
    options = training_options(RunSettings(**settings), Namespace(device=device, fsdp=None))
    assert options == {"dtype": dtype, "device_map": {"": device}}
    assert "device_map" not in training_options(RunSettings(**settings), Namespace(device=device, fsdp=True))
    assert inference_options(LoadSettings(), device)["dtype"] == ("bfloat16" if has_bfloat16 else "auto")


def test_a_plain_start_takes_one_of_several_gpus_and_says_how_to_use_all(train, monkeypatch, caplog):
    finish = TrainingArguments.__post_init__

    def find_four(args):
        finish(args)
        args._n_gpu = 4

    monkeypatch.setattr(TrainingArguments, "__post_init__", find_four)
    options = build_parser().parse_known_args(train)[0]
    options.training_flags = []
    args = read_training_arguments(options, {})
    assert (args.n_gpu, args.train_batch_size) == (1, 8)
    assert "accelerate launch --multi_gpu --num_processes 4 --module hf_timestamp train" in caplog.text
