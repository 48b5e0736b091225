"""What needs a GPU. With GPU_TESTS_ON_CPU=1 the tests run on a CPU, which only shows that they can run."""

import json
import os

import pytest
import torch
from helpers import MODES, ROWS, arguments, close, generated, launch_two, trainer_for
from transformers.utils import is_flash_attn_2_available

from hf_timestamp import TimestampCollator
from hf_timestamp.cli.main import main
from hf_timestamp.training.loading import best_device

DEVICE = best_device()
ON_GPU = DEVICE.type != "cpu"
pytestmark = pytest.mark.skipif(not ON_GPU and not os.environ.get("GPU_TESTS_ON_CPU"), reason="needs a GPU")
CASES = [{"mode": mode} for mode in MODES] + [{"generator": "damped_rotation"}, {"unordered": True}]


@pytest.mark.parametrize("options", CASES)
def test_a_model_that_is_converted_on_the_gpu_agrees_with_the_cpu(convert, corpus, options):
    model, processor = convert(corpus=corpus, **options)
    on_device, _ = convert(corpus=corpus, device_map={"": DEVICE}, **options)
    on_device.load_state_dict(model.state_dict())
    inputs = processor(**ROWS, return_tensors="pt")
    expected, real = model(**inputs).logits, inputs["attention_mask"].bool()
    _, expected_steps = generated(model, inputs)
    inputs = inputs.to(DEVICE)
    close(on_device(**inputs).logits.cpu()[real], expected[real], 5e-3)
    close(generated(on_device, inputs)[1].cpu(), expected_steps, 5e-3)


@pytest.mark.parametrize(("precision", "tolerance"), [({}, 5e-3), ({"bf16": True}, 0.1), ({"fp16": ON_GPU}, 0.1)])
def test_training_follows_the_cpus(convert, corpus, tmp_path, precision, tolerance):
    losses = []
    for settings in ({}, {"use_cpu": not ON_GPU} | precision):
        trainer = trainer_for(*convert(corpus=corpus), corpus, arguments(tmp_path, **settings))
        losses.append(trainer.train().training_loss)
    assert trainer.model.device.type == DEVICE.type
    close(*losses, tolerance)


@pytest.fixture
def flags(backbone, posts_csv, tmp_path):
    place = ["--model", backbone(), "--data", posts_csv, "--output-dir", str(tmp_path / "run")]
    return [*place, *"--source-column author --context-length 32 --max-steps 10 --save-steps 5".split()]


def reads_the_date(folder):
    scores = json.loads((folder / "results.json").read_text())["heldout"]
    return scores["loss"] < scores["loss_shuffled_dates"]


@pytest.mark.parametrize("recipe", ["", "--lora", "--lora --load-in-4bit", "--freeze-backbone"])
def test_the_commands_run_with_their_defaults(flags, posts_csv, tmp_path, recipe):
    folder = tmp_path / "run"
    main(["train", *flags, *recipe.split()])
    assert reads_the_date(folder)
    is_half = ON_GPU and recipe != ""
    assert json.loads((folder / "config.json").read_text())["dtype"] == ("bfloat16" if is_half else "float32")
    main(["evaluate", str(folder), "--data", posts_csv])
    main(["generate", str(folder), "--time", "2005", "--max-new-tokens", "4"])
    main(["date", str(folder), "--text", "xyz"])
    main(["trust", str(folder), "--data", posts_csv, "--query", "abc", "--time", "2005"])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(("config", "recipe"), [("ddp", "--bf16"), ("fsdp2", "--fp16"), ("fsdp2", "--lora")])
def test_two_gpus_finish_a_run(flags, tmp_path, config, recipe):
    launch_two("train", [*flags, recipe], config)
    assert reads_the_date(tmp_path / "run")


@pytest.mark.skipif(not is_flash_attn_2_available(), reason="needs flash-attn")
def test_flash_attention_keeps_time_and_keeps_packed_examples_apart(convert):
    loading = {"dtype": torch.float16, "device_map": {"": DEVICE}}
    flash, processor = convert(attn_implementation="flash_attention_2", **loading)
    plain, _ = convert(**loading)
    texts = ["the longest text of all", "short", "a second one", "third", "and a fourth"]
    packed = TimestampCollator(processor)([processor(text, str(2001 + n)) for n, text in enumerate(texts)])
    assert len(packed["input_ids"]) == 3
    for batch in (packed, processor(**ROWS, return_tensors="pt")):
        inputs = {name: values.to(DEVICE) for name, values in batch.items() if name != "use_cache"}
        real = inputs.get("attention_mask", torch.ones_like(inputs["input_ids"])).bool()
        close(flash(**inputs, use_cache=False).logits[real], plain(**inputs, use_cache=False).logits[real], 0.1)
