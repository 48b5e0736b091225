"""`train` in two processes: under FSDP2 it is killed and resumed, and ends where DDP does."""

import json

import pandas as pd
import pytest
from helpers import LLAMA, SIZES, byte_tokenizer, close, gap, launch_two, logits, posts
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Gemma3Config

from hf_timestamp import trained_spans
from hf_timestamp.training.checkpoints import load_checkpoint

RECIPES = {"whole": [], "lora": ["--lora"]}


def save_multimodal(folder):
    text = LLAMA | {"head_dim": 16, "vocab_size": 270}
    vision = SIZES | {"intermediate_size": 48, "image_size": 16, "patch_size": 8}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=265)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer(bos=True).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def runs(backbone, posts_csv, tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")
    multimodal = save_multimodal(root / "gemma")

    def train(kind, recipe, *more):
        flags = "--source-column author --mode both --context-length 32 --max-steps 6 --save-steps 2 --logging-steps 1"
        flags += " --learning-rate 1e-3 --per-device-train-batch-size 2 --gradient-accumulation-steps 2"
        place = ["--model", backbone(), "--data", posts_csv, "--output-dir", str(root / f"{kind}-{recipe}")]
        return json.dumps(["train", *place, *flags.split(), *RECIPES[recipe], *more])

    def launch(*commands, config=None):
        return launch_two("../tests/cli/two_processes", commands, config, check=False).returncode

    later = posts(60).assign(created_at=pd.date_range("2031", periods=60, freq="5D"))
    later.to_csv(root / "later.csv", index=False)

    def update(kind, recipe, *more):
        parent = ["--model", str(root / f"ddp-{recipe}"), "--data", str(root / "later.csv"), "--max-steps", "3"]
        return train(f"{kind}-update", recipe, *parent, *more)

    killed = "--run-name", "killed"
    ddp = [train("ddp", recipe) for recipe in RECIPES]
    ddp += [train("gemma", recipe, "--model", multimodal, "--max-steps", "3") for recipe in RECIPES]
    ddp += [update("ddp", recipe) for recipe in RECIPES]
    # FSDP is asked for by the flag, whose checkpoints are sharded, and by Accelerate's config.
    by_flag = ["--fsdp", "--fsdp-config", json.dumps({"version": 2, "state_dict_type": "SHARDED_STATE_DICT"})]
    assert launch(*ddp, train("fsdp", "whole", *by_flag, *killed)) != 0
    assert launch(train("fsdp", "lora", *killed), config="fsdp2") != 0
    assert [(root / f"fsdp-{recipe}/checkpoint-2/trainer_state.json").exists() for recipe in RECIPES] == [True, True]
    assert not list(root.glob("fsdp-*/results.json"))
    by_config = ["--fsdp", "--fsdp-config", json.dumps({"version": 2, "state_dict_type": "FULL_STATE_DICT"})]
    resumed = train("fsdp", "whole", *by_flag, "--resume"), train("fsdp", "lora", *by_config, "--resume")
    assert launch(*resumed, update("fsdp", "whole", *by_config)) == 0
    return root


def record(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_killed_fsdp2_run_resumes_and_matches_ddp(runs, recipe):
    ddp, fsdp = runs / f"ddp-{recipe}", runs / f"fsdp-{recipe}"
    assert ddp.with_suffix(".class").read_text() == "DistributedDataParallel"
    assert fsdp.with_suffix(".class").read_text().startswith("FSDP")
    steps = []
    for folder in (ddp, fsdp):
        log = record(folder, "trainer_state")["log_history"]
        steps.append([[row["loss"], row["grad_norm"], row["lambda"]] for row in log if "loss" in row])
    assert len(steps[0]) == 6
    close(*steps, 2e-3)
    close(record(fsdp, "results"), record(ddp, "results"), 1e-3)

    (model, processor), (sharded, _) = load_checkpoint(ddp), load_checkpoint(fsdp)
    expected = logits(model, processor, "2005", "ann")
    close(logits(sharded, processor, "2005", "ann"), expected, 5e-3)
    assert gap(expected, logits(model, processor, "2015", "ann")) > 0.5


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_sharded_run_saves_our_own_code_and_its_record(runs, recipe):
    ddp, fsdp = runs / f"ddp-{recipe}", runs / f"fsdp-{recipe}"
    assert {path.name for path in fsdp.iterdir()} == {path.name for path in ddp.iterdir()}
    for name in ("architectures", "auto_map", "trained_spans_us"):
        assert record(fsdp, "config")[name] == record(ddp, "config")[name]
    assert trained_spans(load_checkpoint(fsdp)[0]) == record(ddp, "config")["trained_spans_us"]


@pytest.mark.parametrize("name", ["ddp-update-whole", "ddp-update-lora", "fsdp-update-whole"])
def test_an_update_in_two_processes_keeps_the_past(runs, name):
    parent, _ = load_checkpoint(runs / f"ddp-{name.rpartition('-')[2]}", merge=False)
    model, processor = load_checkpoint(runs / name, merge=False)
    close(logits(model, processor, "2005", "ann"), logits(parent, processor, "2005", "ann"), 1e-5)
    assert model.time_channel.updates[-1].up.any()
    if name.startswith("fsdp"):
        twin, _ = load_checkpoint(runs / "ddp-update-whole")
        close(logits(model, processor, "2031-06"), logits(twin, processor, "2031-06"), 5e-3)
    else:
        further = record(runs / name, "results")["further"]
        assert further["loss"] < further["loss_before"] and further["old_logit_change"] < 1e-5


def test_a_vision_tower_is_left_alone_under_ddp(runs):
    adapter = load_file(runs / "gemma-lora/adapter_model.safetensors")
    assert any("lora_A" in name for name in adapter) and not any("vision" in name for name in adapter)
    assert all(record(runs / f"gemma-{recipe}", "trainer_state")["global_step"] == 3 for recipe in RECIPES)
