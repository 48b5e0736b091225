"""Chat templates, TRL and the pipeline."""

import pytest
import torch
from helpers import CHAT, CHAT_TEMPLATE, shake, us
from transformers import pipeline

from hf_timestamp import UNKNOWN_TIME, TimestampPipeline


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
