"""LoRA, and the time channel alone on a frozen backbone."""

import copy
import json
import shutil

import pytest
import torch
from helpers import (
    CALL,
    RANGE,
    arguments,
    close,
    gap,
    lora,
    posts,
    refusal,
    save_backbone,
    saved_adapter,
    shake,
    trainer_for,
)
from peft import AutoPeftModelForCausalLM, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from hf_timestamp import add_timestamps, inspect_model
from hf_timestamp.cli.main import main
from hf_timestamp.training.checkpoints import load_checkpoint


def changed(model, before):
    return {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}


@pytest.mark.parametrize(("family", "saved_first"), [("llama", False), ("gpt_neox", False), ("gpt_neox", True)])
def test_a_plain_adapter_trains_saves_loads_and_merges_with_time(backbone, corpus, tmp_path, family, saved_first):
    model, processor = add_timestamps(backbone(family), "both", corpus=corpus)
    if saved_first:
        shake(model).save_pretrained(tmp_path / "base")
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    inputs = processor(**CALL)
    plain, model = model(**inputs).logits, get_peft_model(model, lora())
    before = copy.deepcopy(dict(model.named_parameters()))
    trainer_for(model, processor, corpus, arguments(tmp_path, learning_rate=1e-2)).train()
    assert changed(model, before) == {name for name in before if "lora_" in name or "modules_to_save" in name}
    assert not any("time_channel" in name and "lora_" in name for name in before)
    expected = model.eval()(**inputs).logits
    assert gap(expected, model(**processor(**CALL | {"timestamps": "2019"})).logits) > 1e-2

    model.save_pretrained(tmp_path / "adapter")
    close(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")(**inputs).logits, expected)
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert torch.equal(loaded.generate(**inputs, max_new_tokens=3), model.generate(**inputs, max_new_tokens=3))
    with loaded.disable_adapter():
        close(loaded(**inputs).logits, plain)
    loaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert json.loads((tmp_path / "merged/config.json").read_text())["adapter_base"] is None
    close(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(**inputs).logits, expected)
    shutil.move(tmp_path / "adapter", tmp_path / "moved")
    close(AutoModelForCausalLM.from_pretrained(tmp_path / "moved")(**inputs).logits, expected)


def test_add_adapter_holds_the_time_channel_too(convert, tmp_path):
    model, processor = convert()
    model.add_adapter(lora(init_lora_weights=False))
    assert all(weight.requires_grad for weight in shake(model.time_channel.modules_to_save).parameters())
    model.save_pretrained(tmp_path)
    close(AutoModelForCausalLM.from_pretrained(tmp_path)(**processor(**CALL)).logits, model(**processor(**CALL)).logits)


def test_the_callers_config_still_serves_a_stock_model(convert, backbone, tmp_path):
    config = lora(target_modules=["q_proj"])
    get_peft_model(convert()[0], config)
    get_peft_model(AutoModelForCausalLM.from_pretrained(backbone()), config).save_pretrained(tmp_path)
    assert config.modules_to_save is None and not (tmp_path / "config.json").exists()


def test_a_second_adapter_without_the_channel_is_refused(convert):
    model, processor = convert()
    model = get_peft_model(model, lora())
    model.add_adapter("other", lora())
    model.set_adapter("other")
    with pytest.raises(ValueError, match="modules_to_save"):
        model(**processor(**CALL))


def test_a_frozen_backbone_trains_the_channel_alone(convert, corpus, tmp_path):
    model, processor = convert(corpus=corpus)
    before = copy.deepcopy(dict(model.named_parameters()))
    trainer_for(model.freeze_backbone(), processor, corpus, arguments(tmp_path, gradient_checkpointing=True)).train()
    assert changed(model, before) == {name for name in before if "time_channel" in name}
    with pytest.raises(ValueError, match="no parameters of its own"):
        convert("ordinal", sources=[])[0].freeze_backbone()


def test_the_commands_take_an_adapter(backbone, posts_csv, tmp_path, capsys):
    def flags(model, name, data=posts_csv):
        words = "--lora 2 --source-column author --context-length 32 --max-steps 4 --save-steps 2 --learning-rate 0.01"
        return ["train", "--model", str(model), "--data", data, "--output-dir", str(tmp_path / name), *words.split()]

    main(flags(backbone(), "first"))
    assert not (tmp_path / "first/model.safetensors").exists()
    expected = load_checkpoint(tmp_path / "first")[0].state_dict()
    shutil.rmtree(tmp_path / "first/checkpoint-4")
    main([*flags(backbone(), "first"), "--resume"])
    close(load_checkpoint(tmp_path / "first")[0].state_dict(), expected, 1e-6)
    capsys.readouterr()
    main(["evaluate", str(tmp_path / "first"), "--data", posts_csv, "--source-column", "author", "--json"])
    scores = json.loads((tmp_path / "first/results.json").read_text())
    assert json.loads(capsys.readouterr().out)["heldout"] == pytest.approx(scores["heldout"], abs=1e-4)
    main(["inspect", str(tmp_path / "first")])

    later = posts().assign(created_at=lambda frame: frame.created_at + (frame.created_at.max() - frame.created_at[0]))
    later.assign(author="dee").to_csv(tmp_path / "later.csv")
    main(flags(tmp_path / "first", "second", str(tmp_path / "later.csv")))
    model, processor = load_checkpoint(tmp_path / "second")
    assert processor.sources == ["ann", "bo", "cy", "dee"] and model.time_channel.added_shift.weight.any()
    assert "rank 2" in refusal(capsys, *flags(tmp_path / "first", "third"), "--lora", "4")


def test_an_adapter_refuses_a_local_base_that_has_changed(tmp_path):
    save_backbone("llama", tmp_path / "base")
    saved_adapter(add_timestamps(tmp_path / "base", time_range=RANGE)[0], tmp_path / "adapter")
    save_backbone("llama", tmp_path / "base")  # written again, but the same
    AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")
    save_backbone("llama", tmp_path / "base", initializer_range=0.21)
    with pytest.raises(ValueError, match="have changed since this adapter"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")


@pytest.mark.parametrize("change", ["trained", "merged"])
def test_an_adapter_carries_a_base_that_exists_only_in_memory(convert, tmp_path, change):
    model, processor = convert()
    model = shake(model, 0.01) if change == "trained" else saved_adapter(model, tmp_path / "first").merge_and_unload()
    expected = saved_adapter(model, tmp_path / "adapter")(**processor(**CALL)).logits
    shutil.move(tmp_path / "adapter", tmp_path / "moved")
    close(AutoModelForCausalLM.from_pretrained(tmp_path / "moved")(**processor(**CALL)).logits, expected)


def test_adapters_that_are_turned_off_and_on_again_keep_time(convert, tmp_path):
    model, processor = convert()
    expected = saved_adapter(model, tmp_path)(**processor(**CALL)).logits
    assert not (tmp_path / "base").exists()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    loaded.disable_adapters()
    assert gap(loaded(**processor(**CALL)).logits, expected) > 0.1
    loaded.enable_adapters()
    close(loaded(**processor(**CALL)).logits, expected)


@pytest.mark.parametrize("format_1", [False, True])
def test_an_adapter_goes_only_on_a_conversion_with_its_own_range(convert, tmp_path, format_1):
    model, processor = convert()
    expected = saved_adapter(model, tmp_path / "adapter")(**processor(**CALL)).logits
    if format_1:
        settings = json.loads((path := tmp_path / "adapter/adapter_config.json").read_text())
        path.write_text(json.dumps(settings | {"auto_mapping": None}))
    close(PeftModel.from_pretrained(convert()[0], tmp_path / "adapter")(**processor(**CALL)).logits, expected)
    with pytest.raises(ValueError, match="another origin_us"):
        PeftModel.from_pretrained(convert(time_range=("1990", "2020"))[0], tmp_path / "adapter")


def test_an_adapter_and_a_classifier_can_be_inspected(convert, tmp_path, capsys):
    adapted = saved_adapter(convert()[0], tmp_path / "adapter")
    found, merged = inspect_model(adapted), inspect_model(adapted.merge_and_unload())
    assert (found.periods, found.lambda_, found.added_parameters) == (
        merged.periods,
        merged.lambda_,
        merged.added_parameters,
    )
    convert(task="text-classification")[0].save_pretrained(tmp_path / "classifier")
    main(["inspect", str(tmp_path / "classifier")])
    assert "Periods of the embedding" in capsys.readouterr().out
