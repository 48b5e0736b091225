import numpy as np
import pandas as pd
import pytest
from helpers import byte_tokenizer, us

from hf_timestamp import UNKNOWN_TIME, TimestampCollator, TimestampProcessor

A, B = us("2001"), us("2002")
TIMELINE = {"text": [["ab", "cd"]], "timestamps": [["2001", "2002"]], "sources": [["ann", "bo"]]}


@pytest.fixture(scope="module")
def processor():
    return TimestampProcessor(byte_tokenizer(bos=True), ["ann", "bo", "Zoë"], can_pack=True)


def test_a_single_event_has_the_tokenizers_own_ids(processor):
    inputs = processor("hello", "2001", "Zoe\u0308")
    assert inputs["input_ids"] == [processor.tokenizer("hello")["input_ids"]]
    assert inputs["timestamps"] == [[A] * 6] and inputs["source_ids"] == [[3] * 6]


def test_a_separator_belongs_to_the_event_that_it_opens(processor):
    inputs = processor(**TIMELINE)
    assert processor.decode(inputs["input_ids"][0]) == "<s>ab</s>cd"
    assert inputs["timestamps"] == [[A, A, A, B, B, B]] and inputs["source_ids"] == [[1, 1, 1, 2, 2, 2]]


@pytest.mark.parametrize(("side", "mask"), [("left", [0, 1, 1]), ("right", [1, 1, 0])])
def test_padding(processor, side, mask):
    inputs = processor(["a", "bc"], ["2001", None], padding_side=side, return_tensors="pt")
    assert inputs["attention_mask"].tolist() == [mask, [1, 1, 1]]
    assert inputs["timestamps"].tolist() == [[A if real else UNKNOWN_TIME for real in mask], [UNKNOWN_TIME] * 3]


@pytest.mark.parametrize(("side", "text", "times"), [("right", "<s>ab", [A, A, A]), ("left", "<s>cd", [A, B, B])])
def test_truncation_keeps_times_aligned(processor, side, text, times):
    inputs = processor(**TIMELINE, truncation=True, truncation_side=side, max_length=3)
    assert processor.decode(inputs["input_ids"][0]) == text and inputs["timestamps"] == [times]


def test_columns_of_a_frame_are_taken(processor):
    frame = pd.DataFrame({"text": ["a", "b"], "time": pd.to_datetime(["2001", None]), "by": ["bo", None]}, index=[7, 3])
    for convert in (lambda column: column, np.asarray):
        inputs = processor(*(convert(frame[name]) for name in frame))
        assert inputs["timestamps"] == [[A, A], [UNKNOWN_TIME] * 2] and inputs["source_ids"] == [[2, 2], [0, 0]]


def test_an_empty_prompt_has_a_token_to_continue_from():
    inputs = TimestampProcessor(byte_tokenizer(bos=False))("", "2001")
    assert inputs["input_ids"] == [[2]] and inputs["timestamps"] == [[A]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("a",), "timestamps=None if the time is unknown"),
        ((["a", "b"], ["2001"]), "2 rows but `timestamps` has 1"),
        (([["a", "b"]], [["2001"]]), r"text\[0\] has 2 events"),
        ((["a", None], "2001"), r"text\[1\] must be a string"),
        (("a", "last week"), "cannot read 'last week'"),
        (("a", "01/02/2003"), "date_order"),
        (("a" * 10_000_001, "2001"), "10,000,000 characters"),
    ],
    ids=range(7),
)
def test_bad_calls_say_what_is_wrong(processor, arguments, message):
    with pytest.raises(ValueError, match=message):
        processor(*arguments)


def test_time_options_reach_the_parser(processor):
    assert processor("a", "01/02/2003", date_order="dmy", timezone="Asia/Tokyo")["timestamps"][0][0] == us(
        "2003-01-31T15"
    )


def test_sources_given_to_a_model_without_them_are_reported():
    with pytest.warns(UserWarning, match="without sources"):
        TimestampProcessor(byte_tokenizer(bos=False))("a", "2001", "ann")


def test_the_collator_packs_and_labels(processor):
    batch = TimestampCollator(processor)([processor(text, "2001") for text in ("abcde", "a", "bc", "def")])
    assert batch["position_ids"].tolist() == [[0, 1, 2, 3, 4, 5], [0, 1, 0, 1, 2, 3], [0, 1, 2, 3, 4, 5]]
    assert (batch["labels"] != -100).int().tolist() == [[0, 1, 1, 1, 1, 1], [0, 1, 0, 1, 1, 0], [0, 1, 1, 1, 0, 0]]
    assert "attention_mask" not in batch and batch["use_cache"] is False


def test_the_collator_never_cuts_or_drops(processor):
    with pytest.raises(ValueError, match="max_length is 3"):
        TimestampCollator(processor, max_length=3)([processor("abcde", "2001")])
    with pytest.raises(ValueError, match="no `timestamps`"):
        TimestampCollator(processor)([{"input_ids": [3, 4]}])
    with pytest.raises(ValueError, match="`timestamps` must hold one integer"):
        TimestampCollator(processor)([{"input_ids": [3, 4], "timestamps": [1.5e9, 1.5e9]}])
