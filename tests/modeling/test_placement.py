"""Backbones that are offloaded or quantised."""

import json

import bitsandbytes
import pytest
import torch
from helpers import add_timestamps_with_weights, arguments, close, gap, logits, lora, saved_adapter, trainer_for
from peft import get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_timestamp.training.checkpoints import load_checkpoint

ONE_LAYER = {"model.layers.0": "disk", "model.layers.1": "cpu"}
REST = ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head")
DEVICE_MAPS = [ONE_LAYER | dict.fromkeys(REST, "cpu"), ONE_LAYER | dict.fromkeys(REST, "disk")]


def four_bits():
    return {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": {"": "cpu"}}


@pytest.fixture(params=DEVICE_MAPS)
def offloaded(request, convert, corpus, tmp_path):
    return convert(corpus=corpus, device_map=request.param, offload_folder=tmp_path / "offload")


@pytest.mark.filterwarnings("ignore:Attempting to save")
def test_an_offloaded_model_converts_and_saves(offloaded, convert, corpus, tmp_path):
    model, processor = offloaded
    expected = logits(convert(corpus=corpus)[0], processor, "2005")
    assert model.hf_device_map["language_model.model.layers.0"] == "disk"
    close(logits(model, processor, "2005"), expected)
    model.save_pretrained(tmp_path / "saved")
    close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), processor, "2005"), expected)


def test_an_offloaded_model_trains_an_adapter_like_a_whole_one(offloaded, convert, corpus, tmp_path):
    found = []
    for number, (model, processor) in enumerate([offloaded, convert(corpus=corpus)]):
        model = get_peft_model(model, lora())
        for name, weight in model.named_parameters():
            if "lora_A" in name:
                torch.manual_seed(len(name))
                torch.nn.init.normal_(weight)
        trainer = trainer_for(model, processor, corpus, arguments(tmp_path / str(number)))
        trainer.train()
        trainer.save_model()
        found.append(logits(load_checkpoint(tmp_path / str(number))[0], processor, "2005"))
    close(*found, 1e-3)


def test_without_an_adapter_the_weights_that_are_not_offloaded_train(offloaded, corpus, tmp_path, caplog):
    model, processor = offloaded
    weights = [model.time_channel.projection.weight, model.base_model.layers[1].mlp.up_proj.weight]
    before = [weight.clone() for weight in weights]
    trainer_for(model, processor, corpus, arguments(tmp_path)).train()
    assert not any(map(torch.equal, weights, before)) and "offloaded, so they stay" in caplog.text


def test_an_adapter_loads_onto_an_offloaded_base(convert, tmp_path):
    model, processor = convert()
    expected = logits(saved_adapter(model, tmp_path / "adapter"), processor, "2005")
    options = {"device_map": DEVICE_MAPS[0], "offload_folder": tmp_path / "offload"}
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", **options)
    assert loaded.base_model.layers[0].input_layernorm.weight.is_meta
    close(logits(loaded, processor, "2005"), expected)


def test_peft_adapts_and_merges_layers_of_four_bits(backbone, tmp_path):
    model, processor = add_timestamps_with_weights(backbone("gpt_neox"), "both", **four_bits())
    assert model.is_loaded_in_4bit and model.quantization_method == "bitsandbytes"
    plain = logits(model, processor, "2005")
    adapted = saved_adapter(model, tmp_path / "adapter")
    assert type(model.base_model.layers[0].attention.dense).__name__ == "Linear4bit"
    expected = logits(adapted, processor, "2005")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", **four_bits())
    close(logits(loaded, processor, "2005"), expected)

    merged = adapted.merge_and_unload()  # which quantises again
    assert (logits(merged, processor, "2005") - expected).norm() < 0.7 * (plain - expected).norm()
    with pytest.raises(ValueError, match="saved nowhere"):
        get_peft_model(merged, lora()).save_pretrained(tmp_path / "second")


def test_an_adapter_of_four_bits_loads_onto_the_whole_weights_too(backbone, convert, tmp_path):
    quantised, processor = add_timestamps_with_weights(backbone(), "both", **four_bits())
    saved_adapter(quantised, tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not any(isinstance(module, bitsandbytes.nn.Linear4bit) for module in loaded.modules())
    whole = convert()[0].base_model.layers[0].mlp.up_proj.weight
    close(loaded.base_model.layers[0].mlp.up_proj.base_layer.weight, whole, 0)
    assert gap(logits(loaded, processor, "2005"), logits(loaded, processor, "2015")) > 0.01


def test_a_base_that_is_stored_in_four_bits_stays_so(backbone, tmp_path):
    model, processor = add_timestamps_with_weights(backbone(), "both", **four_bits())
    model.save_pretrained(tmp_path / "ours")
    stock = AutoModelForCausalLM.from_pretrained(backbone(), **four_bits())
    stock.save_pretrained(tmp_path / "stock")
    processor.tokenizer.save_pretrained(tmp_path / "stock")
    assert "quantization_config" in json.loads((tmp_path / "ours/config.json").read_text())
    ours = AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    close(logits(ours, processor, "2005"), logits(model, processor, "2005"))
    for number, base in enumerate([ours, add_timestamps_with_weights(tmp_path / "stock", "both")[0]]):
        expected = logits(saved_adapter(base, tmp_path / str(number)), processor, "2005")
        close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / str(number)), processor, "2005"), expected)


def test_a_checkpoint_is_quantised_on_loading_but_not_its_time_channel(convert, tmp_path):
    model, processor = convert()
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, **four_bits())
    assert isinstance(loaded.base_model.layers[0].mlp.up_proj, bitsandbytes.nn.Linear4bit)
    close(list(loaded.time_channel.parameters()), list(model.time_channel.parameters()), 0)


def test_a_channel_that_a_trainer_has_cast_is_refused_until_it_is_cast_back(convert):
    model, processor = convert()
    for weight in model.time_channel.parameters():
        weight.data = weight.data.bfloat16()
    with pytest.raises(ValueError, match="DeepSpeed"):
        logits(model, processor, "2005")
    model.time_channel.float()
    assert logits(model, processor, "2005").isfinite().all()
