"""Chat templates, TRL and the pipeline."""

import copy

import datasets
import pytest
import torch
from helpers import CHAT_TEMPLATE, close, posts, shake, us
from peft import LoraConfig
from test_training import arguments
from transformers import Trainer, pipeline
from trl import SFTConfig, SFTTrainer

from hf_timestamp import UNKNOWN_TIME, TimelineDataset, TimestampCollator, TimestampPipeline, load_corpus

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " user? ", "timestamp": "2003", "source": "ann"},
    {"role": "assistant", "content": "user", "timestamp": "2015", "source": "bo"},
]


@pytest.fixture
def chatting(convert):
    model, processor = convert(family="gpt_neox")
    shake(model.time_channel, 0.3)
    processor.chat_template = processor.tokenizer.chat_template = CHAT_TEMPLATE
    return model, processor


def test_each_message_has_its_own_time_and_only_replies_are_scored(chatting):
    _, processor = chatting
    options = {"add_generation_prompt": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(CHAT, return_labels=True, reply_timestamp="2019", **options)
    assert torch.equal(inputs.input_ids, processor.tokenizer.apply_chat_template(CHAT, **options).input_ids)

    def text(chosen):
        return processor.decode(inputs.input_ids[chosen])

    assert text(inputs.timestamps == UNKNOWN_TIME) == "<s>system\nBe brief.</s>"
    assert text(inputs.timestamps == us("2003")) == text(inputs.source_ids == 1) == "\n<s>user\nuser?</s>"
    assert text(inputs.timestamps == us("2015")) == text(inputs.source_ids == 2) == "\n<s>assistant\nuser</s>"
    assert text(inputs.timestamps == us("2019")) == "\n<s>assistant\n"
    assert text(inputs.labels != -100) == "user</s>"
    assert processor.apply_chat_template([CHAT, CHAT[:2]], **options).timestamps[:, -1].tolist() == [
        us("2015"),
        us("2003"),
    ]


def test_a_chat_that_cannot_be_dated_is_refused(chatting):
    _, processor = chatting
    with pytest.raises(ValueError, match='Message 0 has no "timestamp"'):
        processor.apply_chat_template([{"role": "user", "content": "Hi"}])
    with pytest.raises(ValueError, match="drops or reorders"):
        processor.apply_chat_template(CHAT, chat_template="{{ messages[-1].content }}")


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


def test_the_pipeline_dates_each_prompt(chatting, tmp_path):
    model, processor = chatting
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    write, settings = pipeline("text-generation", str(tmp_path), trust_remote_code=True), {"max_new_tokens": 8}

    def direct(inputs):
        tokens = model.generate(**inputs, **settings)[0, inputs.input_ids.shape[1] :]
        return processor.decode(tokens, skip_special_tokens=True)

    texts, times = ["abc", "abc", "a longer one"], ["2001", "2018", None]
    expected = [direct(processor(*pair, "bo", return_tensors="pt")) for pair in zip(texts, times, strict=True)]
    assert expected[0] != expected[1]
    greedy = settings | {"do_sample": False, "return_full_text": False}
    found = write(texts, timestamp=times, source="bo", batch_size=3, **greedy)
    assert [row[0]["generated_text"] for row in found] == expected
    inputs = processor.apply_chat_template(CHAT[:2], add_generation_prompt=True, return_tensors="pt")
    assert write(CHAT[:2], **greedy)[0]["generated_text"] == direct(inputs)
    own = TimestampPipeline(model=model, processor=processor, timestamp="2018", source="bo")
    assert own("abc", **greedy)[0]["generated_text"] == expected[1]
    with pytest.raises(ValueError, match="This model uses time"):
        write("abc")
