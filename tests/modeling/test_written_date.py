"""The date written as text before an event."""

import json

import pytest
import torch
from helpers import CHAT_TEMPLATE, MODES, arguments, byte_tokenizer, close, logits, refusal, us

from hf_timestamp import TimelineDataset, TimestampProcessor, add_timestamps, date_text, load_corpus, source_receipt
from hf_timestamp.cli.main import main
from hf_timestamp.settings import RunSettings
from hf_timestamp.training.checkpoints import load_checkpoint
from hf_timestamp.training.finetune import training_context_options

TIMELINE = {"text": [["a", "b", "c", "d", "e"]], "timestamps": [["2003-01", "2003-09", None, "2003", "2010"]]}


def writing(**options):
    return TimestampProcessor(byte_tokenizer(bos=True), **{"write_date": "In %Y:"} | options)


def decoded(processor, inputs):
    return processor.decode(inputs["input_ids"][0])


def test_a_date_is_written_only_where_it_differs_and_has_its_events_time():
    processor = writing()
    inputs = processor(**TIMELINE)
    assert decoded(processor, inputs) == "<s>In 2003:\na</s>b</s>c</s>In 2003:\nd</s>In 2010:\ne"
    assert inputs["timestamps"][0][-11:] == [us("2010")] * 11


def test_an_unordered_model_gets_every_events_date():
    processor = writing(unordered=True)
    assert decoded(processor, processor(**TIMELINE)).count("In 2003:") == 3


def test_it_is_written_in_the_training_files_zone():
    processor = writing(write_date="%Y %H", time_defaults={"timezone": "Asia/Tokyo"})
    assert decoded(processor, processor(["a"], ["2020-01-01 00:30"])) == "<s>2020 00\na"


@pytest.mark.parametrize(
    ("length", "expected"), [(13, "<s>In 2010:\nxyz"), (24, "<s>In 2003:\nf</s>In 2010:\nxyz"), (11, "<s>In 2010:\nz")]
)
def test_text_that_is_cut_on_the_left_keeps_its_date(length, expected):
    processor, cut = writing(), {"truncation": True, "truncation_side": "left"}
    timeline = [["abc", "def", "xyz"]], [["2003", "2003", "2010"]]
    assert decoded(processor, processor(*timeline, max_length=length, **cut)) == expected
    with pytest.raises(ValueError, match="no room for text after the written date"):
        processor(*timeline, max_length=10, **cut)


def test_a_chats_messages_and_its_reply_get_their_dates_and_none_is_scored():
    processor = writing(chat_template=CHAT_TEMPLATE)
    chat = [
        {"role": "user", "content": "Hi", "timestamp": "2003"},
        {"role": "assistant", "content": "Yes", "timestamp": "2004"},
        {"role": "user", "content": "So", "timestamp": "2004"},
    ]
    inputs = processor.apply_chat_template(chat, add_generation_prompt=True, reply_timestamp="2005", return_labels=True)
    assert decoded(processor, inputs) == (
        "<s>user\nIn 2003:\nHi</s>\n<s>assistant\nIn 2004:\nYes</s>\n<s>user\nSo</s>\n<s>assistant\nIn 2005:\n"
    )
    assert processor.decode([label for label in inputs["labels"][0] if label != -100]) == "Yes</s>"
    assert inputs["timestamps"][0][-1] == us("2005")
    assert "2005" not in decoded(processor, processor.apply_chat_template(chat, reply_timestamp="2005"))


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        ("2020", "Written in 2000."),
        ("2002", "Written in January 2000."),
        ("2000-02", "Written on January 01, 2000."),
        ("2000-01-02", "Written on January 01, 2000 at 00:00."),
    ],
)
def test_the_default_sentence_is_as_fine_as_the_range_needs(backbone, last, expected):
    _, processor = add_timestamps(backbone(), time_range=("2000", last), write_date=True)
    assert decoded(processor, processor("a", "2000")) == f"<s>{expected}\na"


def test_a_format_with_no_date_in_it_is_refused(convert):
    with pytest.raises(ValueError, match="the same at any time"):
        convert(write_date="YYYY")


@pytest.mark.parametrize("mode", MODES)
def test_a_checkpoint_keeps_it_and_takes_no_call_without_times(convert, tmp_path, mode):
    model, processor = convert(mode, write_date="<b>%Y")
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    loaded, again = load_checkpoint(tmp_path)
    assert "<b>2003" in decoded(again, again("a", "2003")) and "<b>" not in (tmp_path / "README.md").read_text()
    close(logits(loaded, again, "2003"), logits(model, processor, "2003"))
    with pytest.raises(ValueError, match="no `timestamps`"):
        loaded(torch.tensor([[5, 6]]))
    with pytest.raises(ValueError, match="give `timestamps`"):
        again("a")


def test_text_prefix_trains_dates_texts_and_trains_further(backbone, posts_csv, tmp_path, capsys):
    flags = [
        "train",
        "--data",
        posts_csv,
        "--source-column",
        "author",
        "--sampling",
        "single",
        "--context-length",
        "64",
    ]
    flags += ["--mode", "text_prefix", "--learning-rate", "1e-2"]
    first = ["--model", backbone(), "--output-dir", str(tmp_path / "first"), "--write-date", "%y"]
    main([*flags, *first, "--max-steps", "200"])
    scores = json.loads((tmp_path / "first/results.json").read_text())["heldout"]
    assert scores["loss"] + 0.05 < scores["loss_shuffled_dates"]
    model, processor = load_checkpoint(tmp_path / "first")
    assert model.config.mode == "ordinal" and model.time_channel.encoding is None
    assert date_text(model, processor, "abcab").high.year <= 2010 <= date_text(model, processor, "xyzxy").low.year
    receipt = source_receipt(model, processor, load_corpus(posts_csv, source="author"), "ab", "2015", context_length=64)
    assert receipt.sources.attention.sum() == pytest.approx(1)

    further = [*flags, "--model", str(tmp_path / "first"), "--max-steps", "1", "--output-dir"]
    main([*further, str(tmp_path / "second")])
    assert load_checkpoint(tmp_path / "second")[1].write_date == "%y"
    assert "write_date cannot be changed" in refusal(capsys, *further, tmp_path / "third", "--write-date", "%Y")


@pytest.mark.parametrize(("mode", "hides"), [("ordinal", False), ("embedding", True)])
def test_dates_are_hidden_in_training_only_for_the_time_channels_sake(convert, corpus, tmp_path, mode, hides):
    model, processor = convert(mode, write_date=True)
    options = training_context_options(model, RunSettings(context_length=32), arguments(tmp_path))
    undated = [
        "Written" not in processor.decode(each["input_ids"]) for each in TimelineDataset(corpus, processor, **options)
    ]
    assert any(undated) == hides


def test_dates_that_overfill_the_backbone_are_refused_before_training(backbone, posts_csv, tmp_path, capsys):
    flags = ["--model", backbone(), "--data", posts_csv, "--output-dir", tmp_path / "run", "--write-date", "%c"]
    assert "Lower --context-length" in refusal(capsys, "train", *flags)
