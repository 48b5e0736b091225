"""The pipelines of the other heads, pairs of texts, and calls from tools that take any processor."""

import ast
from pathlib import Path

import pytest
import torch
from helpers import CHAT_TEMPLATE, add_timestamps_with_weights, close, save_encoder, us
from tokenizers import processors
from transformers import pipeline
from transformers.dynamic_module_utils import get_relative_import_files

from hf_timestamp import TimestampPaddingCollator, TimestampProcessor
from hf_timestamp.modeling import processing_timestamp

TEXTS, TIMES = ["It is <mask> now", "A <mask>"], ["2003", "2019"]


def opened(task, tmp_path, saved_task=None, **options):
    save_encoder("modernbert", tmp_path / "backbone")
    model, processor = add_timestamps_with_weights(tmp_path / "backbone", "embedding", task=saved_task or task)
    model.save_pretrained(tmp_path / "ours")
    processor.save_pretrained(tmp_path / "ours")
    return pipeline(task, str(tmp_path / "ours"), trust_remote_code=True, **options), processor


def first_number(task, output):
    if task == "feature-extraction":
        return output[0][0][0]
    return (output[0] if isinstance(output, list) else output)["score"]


def expected_number(task, pipe, inputs):
    output = pipe.model(**inputs)[0][0]
    if task == "feature-extraction":
        return output[0, 0].item()
    if task == "fill-mask":
        output = output[inputs.input_ids[0] == pipe.tokenizer.mask_token_id]
    return output.softmax(-1).max().item()


@pytest.mark.parametrize(
    ("task", "saved_task"), [("text-classification", None), ("fill-mask", None), ("feature-extraction", "fill-mask")]
)
def test_each_pipeline_takes_times_and_sources(tmp_path, task, saved_task):
    pipe, processor = opened(task, tmp_path, saved_task)
    expected = [
        expected_number(task, pipe, processor(text, time, "bo", return_tensors="pt"))
        for text, time in zip(TEXTS, TIMES, strict=True)
    ]
    assert first_number(task, pipe(TEXTS[0], timestamp="2003", source="bo")) == pytest.approx(expected[0], abs=1e-5)
    assert first_number(task, pipe(TEXTS[0], timestamp="2019", source="bo")) != pytest.approx(expected[0], abs=1e-5)
    outputs = pipe(TEXTS, timestamps=TIMES, sources="bo", batch_size=2)
    assert [first_number(task, output) for output in outputs] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="timestamps"):
        pipe(TEXTS[0])
    with pytest.raises(TypeError, match="not both"):
        pipe(TEXTS[0], timestamp="2003", timestamps="2003")
    pipe.model.set_defaults("2003", "bo")
    assert first_number(task, pipe(TEXTS[0])) == pytest.approx(expected[0], abs=1e-5)


def test_the_classification_pipeline_takes_pairs(tmp_path):
    pipe, processor = opened("text-classification", tmp_path, model_kwargs={"default_timestamp": "2003"})
    inputs = processor("One", "2003", text_pair="Two", return_tensors="pt")
    expected = pytest.approx(expected_number("text-classification", pipe, inputs), abs=1e-5)
    assert pipe({"text": "One", "text_pair": "Two"})["score"] == expected
    assert pipe([{"text": "One", "text_pair": "Two"}], timestamp=["2003"])[0]["score"] == expected


@pytest.mark.parametrize("pair", ["<s> $A </s> $B:1 </s>:1", "<s> $A </s> </s> $B </s>"], ids=["bert", "roberta"])
@pytest.mark.parametrize("truncation", [False, True, "only_first", "only_second"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_an_encoders_pair_is_its_tokenizers(tmp_path, pair, truncation, side):
    tokenizer = save_encoder("bert", tmp_path)
    marks = [("<s>", 1), ("</s>", 2)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", pair, marks)
    tokenizer.model_input_names, tokenizer.truncation_side = ["input_ids", "token_type_ids", "attention_mask"], side
    processor = TimestampProcessor(tokenizer, encoder=True)
    firsts, seconds = ["abcdefghi", "abc", "abcdefgh", "a"], ["stuvwxy", "rstuvwxyz", "stuvwxyz", "z"]
    options = {"truncation": truncation, "max_length": 14 if truncation else None, "padding": True}
    found, expected = processor(firsts, "2003", text_pair=seconds, **options), tokenizer(firsts, seconds, **options)
    assert {name: found[name] for name in expected} == dict(expected)
    examples = [processor(firsts[3], "2003", text_pair=seconds[3])]
    assert TimestampPaddingCollator(processor)(examples)["token_type_ids"].tolist() == examples[0]["token_type_ids"]


def test_a_pair_is_a_timeline_and_may_have_two_times(convert):
    _, processor = convert()
    found = processor("Is it?", [TIMES], text_pair="Yes")
    assert found == processor([["Is it?", "Yes"]], [TIMES]) and found.timestamps[0][-1] == us("2019")
    with pytest.raises(ValueError, match="as many strings"):
        processor(["a", "b"], "2003", text_pair="c")


def test_a_generic_tools_call_leaves_the_time_to_the_model(convert):
    model, processor = convert()
    groups = {"text_kwargs": {"padding": True}, "images_kwargs": {}, "common_kwargs": {"return_tensors": "pt"}}
    inputs = processor(text=["One", "Another"], **groups)
    with pytest.raises(ValueError, match="default_timestamp"):
        model(**inputs)
    expected = model(**processor(["One", "Another"], "2003", "bo", return_tensors="pt")).logits
    close(model.set_defaults("2003", "bo")(**inputs).logits[:, -1], expected[:, -1])
    processor.chat_template = CHAT_TEMPLATE
    chat = processor.apply_chat_template([[{"role": "user", "content": "Hi"}]], processor_kwargs=groups)
    assert isinstance(chat["input_ids"], torch.Tensor) and "timestamps" not in chat


def test_the_processors_file_imports_all_that_it_needs_by_itself():
    """Or a transformers that is too old fails on a missing file, before it can be told so."""
    path = processing_timestamp.__file__
    nodes = ast.walk(ast.parse(Path(path).read_text(encoding="utf-8")))
    direct = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.level}
    assert {Path(file).stem for file in get_relative_import_files(path)} == direct
