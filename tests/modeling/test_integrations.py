"""Each workaround for PEFT and TRL. A failure here means that a private name or a habit has changed."""

import copy
import json
from types import MethodType

import datasets
import pytest
import torch
from helpers import CALL, CHAT, CHAT_TEMPLATE, arguments, close, gap, lora, posts, saved_adapter
from peft import LoraConfig, PeftConfig, get_peft_model
from peft.utils import ModulesToSaveWrapper
from transformers import AutoModelForCausalLM, Trainer
from trl import SFTConfig, SFTTrainer
from trl.trainer.utils import add_fused_lm_head

from hf_timestamp import TimelineDataset, TimestampCollator, load_corpus
from hf_timestamp.modeling import integrations
from hf_timestamp.modeling.hub import is_card_replaceable
from hf_timestamp.modeling.integrations import FIT_KEY, active_channel, is_blank_peft_card, without_peft_wrapper


def sft(model, processor, examples, folder, **options):
    settings = {"use_cpu": True, "bf16": False, "save_strategy": "no", "logging_steps": 1, "max_steps": 3}
    settings |= {"remove_unused_columns": False, "dataset_kwargs": {"skip_prepare_dataset": True}}
    return SFTTrainer(
        model=model,
        args=SFTConfig(str(folder), learning_rate=1e-3, gradient_accumulation_steps=2, **settings),
        train_dataset=examples,
        data_collator=TimestampCollator(processor),
        processing_class=processor.tokenizer,
        **options,
    )


def losses(trainer):
    trainer.train()
    return torch.tensor([log["loss"] for log in trainer.state.log_history[:-1]])


@pytest.mark.parametrize("family", ["llama", "cohere"])
def test_trl_and_a_stock_trainer_take_the_same_steps(convert, tmp_path, family):
    corpus = load_corpus(posts(), source="author")
    (model, processor), (twin, _) = (convert("both", family, corpus=corpus) for _ in range(2))
    examples = datasets.Dataset.from_list(list(TimelineDataset(corpus, processor, 32)))
    before = copy.deepcopy(model.time_channel.state_dict())
    args = arguments(tmp_path, max_steps=3, learning_rate=1e-3, gradient_accumulation_steps=2)
    stock = Trainer(model=twin, args=args, train_dataset=examples, data_collator=TimestampCollator(processor))
    close(losses(sft(model, processor, examples, tmp_path)), losses(stock), 1e-3)
    assert [name for name, weight in model.time_channel.named_parameters() if torch.equal(weight, before[name])] == []


def test_trl_trains_time_under_lora_on_chats(convert, tmp_path):
    model, processor = convert(corpus=load_corpus(posts()))
    example = processor.apply_chat_template(CHAT, return_labels=True, chat_template=CHAT_TEMPLATE, return_tensors="pt")
    expected, before = model(**example).loss, copy.deepcopy(model.time_channel.state_dict())
    examples = datasets.Dataset.from_dict({name: values.tolist() * 16 for name, values in example.items()})
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    close(losses(sft(model, processor, examples, tmp_path, peft_config=config))[0], expected, 1e-3)
    trained = model.time_channel.modules_to_save["default"]
    assert [name for name, weight in trained.named_parameters() if torch.equal(weight, before[name])] == []


@pytest.mark.parametrize(("mode", "missing"), [("both", "timestamps"), ("ordinal", "source_ids")])
def test_trl_without_our_collator_fails_loudly(convert, tmp_path, mode, missing):
    model, processor = convert(mode)
    args = SFTConfig(str(tmp_path), use_cpu=True, bf16=False, max_steps=1)
    texts = datasets.Dataset.from_dict({"text": ["some text"]})
    with pytest.raises(ValueError, match=f"no `{missing}`"):
        SFTTrainer(model=model, args=args, train_dataset=texts, processing_class=processor.tokenizer).train()


def fused_log_probs(model, inputs):
    return model(**inputs, labels=inputs.input_ids, fused_lm_head=True).log_probs


def test_trls_own_forward_is_recognised_and_keeps_the_lexicon(convert, corpus):
    model, processor = convert(corpus=corpus)
    inputs = processor("abcxyz", "2015", "ann", return_tensors="pt")
    expected = model(**inputs).logits[:, :-1].log_softmax(-1).gather(-1, inputs.input_ids[:, 1:, None])[..., 0]
    add_fused_lm_head(model)
    close(fused_log_probs(model, inputs), expected)
    model.time_channel.lexicon.log_ratios.zero_()
    assert gap(fused_log_probs(model, inputs), expected) > 0.05


def test_the_lexicon_does_not_depend_on_the_names_of_trls_keywords(convert, corpus):
    code = """
def forward(self, input_ids, another_keyword=True, **kwargs):
    return self.base_model(input_ids, **kwargs).last_hidden_state @ self.get_output_embeddings().weight.T
"""
    module = {"__name__": "trl.trainer.later_release"}
    exec(code, module)
    model, processor = convert(corpus=corpus)
    inputs = processor("abcxyz", "2015", "ann", return_tensors="pt")
    expected = model(**inputs).logits
    model.forward = MethodType(module["forward"], model)
    close(model(**inputs), expected)


def test_peft_announces_an_adapter_and_its_end_through_peft_config(convert):
    model, _ = convert()
    adapted = get_peft_model(model, lora())
    assert adapted.peft_config["default"].modules_to_save == ["time_channel"]
    assert isinstance(model.time_channel, ModulesToSaveWrapper) and without_peft_wrapper(adapted) is model
    model._hf_peft_config_loaded = True
    adapted.merge_and_unload()
    assert not model.saves_as_adapter and not isinstance(model.time_channel, ModulesToSaveWrapper)


def test_transformers_saves_an_adapter_when_its_private_flag_says_so(convert, tmp_path):
    model, _ = convert()
    assert not model.saves_as_adapter
    model.add_adapter(lora())
    model.save_pretrained(tmp_path)
    assert model.saves_as_adapter and not (tmp_path / "model.safetensors").exists()


def test_the_active_channel_is_the_one_that_peft_calls(convert):
    model, processor = convert()
    adapted = get_peft_model(model, lora())
    called = []
    for channel in (model.time_channel.original_module, model.time_channel.modules_to_save["default"]):
        channel.register_forward_hook(lambda module, args, output: called.append(module))
    adapted(**processor(**CALL))
    active = [active_channel(model)]
    with adapted.disable_adapter():
        adapted(**processor(**CALL))
        active.append(active_channel(model))
    assert called == active and active[0] is not active[1]


def test_the_weights_under_an_adapter_are_found_by_their_old_names(convert):
    model, _ = convert()
    before = copy.deepcopy(model.state_dict())
    get_peft_model(model, lora(init_lora_weights=False))
    close(integrations._base_weights(model.state_dict()), before, 0)


def test_peft_saves_through_the_configs_method_and_keeps_our_note(convert, tmp_path):
    model = saved_adapter(convert()[0], tmp_path)
    saved = PeftConfig.from_pretrained(tmp_path)
    assert saved.base_model_name_or_path == str(tmp_path)
    assert saved.auto_mapping[FIT_KEY]["channel"] == model.config.channel_settings()
    assert {"config.json", "modeling_timestamp.py", "modeling_heads.py"} <= {path.name for path in tmp_path.iterdir()}


def test_an_adapter_that_is_merged_for_now_still_names_its_base(convert, backbone, tmp_path):
    adapted = get_peft_model(convert()[0], lora(init_lora_weights=False))
    adapted.merge_adapter()
    adapted.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["adapter_base"]["name"] == backbone()


def test_a_second_saved_adapter_is_checked_as_its_weights_load(convert, tmp_path):
    saved_adapter(convert()[0], tmp_path)
    other = get_peft_model(convert(time_range=("1990", "2020"))[0], lora())
    with pytest.raises(ValueError, match="another origin_us"):
        other.load_adapter(tmp_path, "second")


def test_what_peft_writes_into_a_card_is_recognised(convert, backbone, tmp_path):
    stock = get_peft_model(AutoModelForCausalLM.from_pretrained(backbone()), lora())
    stock.save_pretrained(tmp_path / "stock")
    assert is_blank_peft_card((tmp_path / "stock/README.md").read_text())

    adapted = saved_adapter(convert()[0], tmp_path / "ours")
    card = tmp_path / "ours/README.md"
    before = card.read_text()
    adapted.create_or_update_model_card(str(card.parent))
    assert card.read_text() != before and is_card_replaceable(card)
